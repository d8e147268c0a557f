"""Programs whose work is done by other people's libraries, through their public functions.

Each imports its own library, so that one which is missing costs no other program.
"""

import importlib.util
import sys
import types

import jax
import jax.numpy as jnp

from .program import Program, normal, scaled


def tracking_model(process_noise):
    """Nearly constant velocity in space: six states, of which three are observed."""
    from dynamax.linear_gaussian_ssm.inference import make_lgssm_params

    with jax.ensure_compile_time_eval():
        dynamics = 0.99 * jnp.eye(6) + 0.1 * jnp.eye(6, k=3)
    return make_lgssm_params(
        jnp.zeros(6), jnp.eye(6), dynamics, jnp.diag(process_noise), jnp.eye(3, 6), jnp.eye(3)
    )


def tracks(count, steps):
    """Each one's process noise and observations."""
    return 0.1 * jnp.exp(0.3 * normal(0, count, 6)), normal(1, count, steps, 3)


def kalman_smoother(scale, steps=50):
    from dynamax.linear_gaussian_ssm import lgssm_smoother

    def smooth(process_noise, observed):
        posterior = lgssm_smoother(tracking_model(process_noise), observed)
        return posterior.marginal_loglik, posterior.smoothed_means

    return jax.vmap(smooth), tracks(scaled(16384, scale), steps)


def parallel_kalman_filter(scale):
    from dynamax.linear_gaussian_ssm import parallel_lgssm_filter

    def follow(process_noise, observed):
        posterior = parallel_lgssm_filter(tracking_model(process_noise), observed)
        return posterior.marginal_loglik, posterior.filtered_means

    return jax.vmap(follow), tracks(scaled(8192, scale), 64)


def import_dynamiqs():
    """It imports QuTiP and IPython only for `isinstance` and plots, so it can do without them."""
    for module, name in ("qutip", "Qobj"), ("IPython.display", "Image"):
        if module not in sys.modules and not importlib.util.find_spec(module.partition(".")[0]):
            sys.modules[module] = types.SimpleNamespace(**{name: type(name, (), {})})
    import dynamiqs

    dynamiqs.set_progress_meter(False)
    return dynamiqs


def kerr_oscillator(scale):
    """The photons in a driven, lossy oscillator, for a sweep of drives. It has few products."""
    dq = import_dynamiqs()

    def photons(drives):
        a = dq.destroy(12)
        hamiltonian = 0.05 * a.dag() @ a.dag() @ a @ a + drives[:, None, None] * (a + a.dag())
        return dq.mesolve(
            hamiltonian,
            [0.5 * a],
            dq.fock(12, 0),
            jnp.linspace(0, 2, 5),
            exp_ops=[a.dag() @ a],
            method=dq.method.Tsit5(max_steps=512),  # By default the checkpoints pass 4 GB.
            save_states=False,
        ).expects.real

    return photons, (jnp.linspace(0.1, 1, scaled(8192, scale)),)


def pulse_propagators(scale):
    """Two coupled qutrits under piecewise constant pulses, with an `expm` for each piece."""
    dq = import_dynamiqs()

    def gates(pulses):
        a, b = dq.destroy(3, 3)
        anharmonicity = -0.2 * (a.dag() @ a.dag() @ a @ a + b.dag() @ b.dag() @ b @ b)
        drift = anharmonicity + 0.1 * (a.dag() @ b + b.dag() @ a)
        times = jnp.linspace(0, 5, 21)
        hamiltonian = drift + dq.pwc(times, pulses, a + a.dag())
        result = dq.sepropagator(hamiltonian, times[::20], save_propagators=False)
        return result.final_propagator.to_jax()[..., :4, :4]

    return gates, (0.5 * normal(0, scaled(2048, scale), 20),)


def pose_graph(scale):
    """The Gauss-Newton blocks of each edge between two poses in SE(3)."""
    from jaxlie import SE3, manifold

    def blocks(*twists):
        start, end, measured = map(SE3.exp, twists)

        def residual(step):
            from_start = measured.inverse() @ manifold.rplus(start, step[:6]).inverse()
            return (from_start @ manifold.rplus(end, step[6:])).log()

        jacobian = jax.jacfwd(residual)(jnp.zeros(12))
        return jacobian.T @ jacobian, jacobian.T @ residual(jnp.zeros(12))

    edges = scaled(262144, scale)
    return jax.vmap(blocks), tuple(0.3 * normal(seed, edges, 6) for seed in range(3))


def stiff_kinetics(scale):
    """Robertson's reactions by an implicit solver, for many sets of rate constants."""
    import diffrax

    def change(_, y, constants):
        rates = constants * jnp.stack([y[0], y[1] ** 2, y[1] * y[2]])
        return jnp.stack([rates[2] - rates[0], rates[0] - rates[1] - rates[2], rates[1]])

    def concentrations(constants):
        return diffrax.diffeqsolve(
            diffrax.ODETerm(change),
            diffrax.Kvaerno5(),
            t0=0,
            t1=1,
            dt0=2e-4,
            y0=jnp.array([1.0, 0, 0]),
            args=constants,
            stepsize_controller=diffrax.PIDController(rtol=1e-4, atol=1e-7),
        ).ys

    spread = jnp.exp(0.1 * normal(0, scaled(16384, scale), 3))
    return jax.vmap(concentrations), (jnp.array([0.04, 3e7, 1e4]) * spread,)


def layered_mirror(scale):
    """The spectrum that eight uniform layers reflect. Nine Fourier orders give 18x18 blocks."""
    import fmmax

    lattice = fmmax.LatticeVectors(u=fmmax.X, v=fmmax.Y)
    expansion = fmmax.generate_expansion(lattice, 9, fmmax.Truncation.CIRCULAR)

    def reflection(thicknesses, wavelengths):
        pair = [
            fmmax.eigensolve_isotropic_media(
                wavelengths, jnp.zeros(2), lattice, jnp.full((1, 1), permittivity), expansion
            )
            for permittivity in (2.1 + 0.01j, 5.8 + 0.01j)
        ]
        return fmmax.stack_s_matrix(pair * 4, list(thicknesses)).s21[..., 0, 0]

    return reflection, (jnp.linspace(0.08, 0.12, 8), jnp.linspace(0.55, 0.65, scaled(8192, scale)))


PROGRAMS = {
    "dynamax_kalman": Program(kalman_smoother),
    "dynamax_kalman/grad": Program(kalman_smoother).gradient(),
    "dynamax_parallel_kalman": Program(parallel_kalman_filter),
    "dynamiqs_mesolve": Program(kerr_oscillator),
    "dynamiqs_mesolve/grad": Program(kerr_oscillator).gradient(),
    "dynamiqs_grape": Program(pulse_propagators),
    "dynamiqs_grape/grad": Program(pulse_propagators).gradient(),
    "jaxlie_pose_graph": Program(pose_graph),
    "fmmax_mirror": Program(layered_mirror),
    "fmmax_mirror/grad": Program(layered_mirror).gradient(),
    "diffrax_stiff": Program(stiff_kinetics, x64=True),
}
