from jax_sbgemm._cli.main import main

raise SystemExit(main())
