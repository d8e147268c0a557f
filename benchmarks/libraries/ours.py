"""Programs from other fields, which we wrote in plain JAX with no regard to this library."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy.linalg import cho_factor, cho_solve
from jax.scipy.stats import multivariate_normal

from .program import Program, normal, scaled


def robot_arm(scale):
    """Rollouts of an arm with six revolute joints, under gravity and given torques."""
    joints, steps, dt = 6, 16, 0.005
    axes = jnp.eye(3)[np.array([2, 1, 1, 0, 1, 0])]
    link, gravity = jnp.array([0.1, 0.0, 0.3]), jnp.array([0.0, 0.0, -9.81])
    masses = jnp.linspace(3.0, 1.0, joints)
    inertias = masses[:, None, None] * jnp.diag(jnp.array([0.01, 0.01, 0.004]))

    def place_link(frame, joint):
        (rotation, origin), (axis, angle) = frame, joint
        skew = jnp.cross(jnp.eye(3), axis)
        turn = jnp.eye(3) + jnp.sin(angle) * skew + (1 - jnp.cos(angle)) * skew @ skew
        rotation = rotation @ turn
        return (rotation, origin + rotation @ link), (rotation, origin)

    def kinematics(angles):
        """For each link, the Jacobians of its two velocities, and its inertia in the world."""
        _, (rotations, origins) = lax.scan(place_link, (jnp.eye(3), jnp.zeros(3)), (axes, angles))
        centres = origins + rotations @ link / 2
        angular = jnp.tri(joints)[:, :, None] * jnp.einsum("jab,jb->ja", rotations, axes)
        linear = jnp.cross(angular, centres[:, None] - origins)
        return linear, angular, rotations @ inertias @ rotations.mT

    def step(state, torques):
        angles, speeds = state
        (linear, angular, inertia), rates = jax.jvp(kinematics, (angles,), (speeds,))
        mass_matrix = jnp.einsum("l,lia,lja->ij", masses, linear, linear)
        mass_matrix += jnp.einsum("lia,lab,ljb->ij", angular, inertia, angular)
        forces = masses[:, None] * (speeds @ rates[0] - gravity)
        moments = jnp.matvec(inertia, speeds @ rates[1]) + jnp.matvec(rates[2], speeds @ angular)
        bias = jnp.einsum("lja,la->j", linear, forces) + jnp.einsum("lja,la->j", angular, moments)
        armature = 0.05 * jnp.eye(joints)
        speeds += dt * cho_solve(cho_factor(mass_matrix + armature), torques - bias - 0.1 * speeds)
        angles += dt * speeds
        return (angles, speeds), angles

    def rollout(torques, angles):
        return lax.scan(step, (angles, jnp.zeros(joints)), torques)[1]

    arms = scaled(16384, scale)
    return jax.vmap(rollout), (normal(0, arms, steps, joints), normal(1, arms, joints))


def spherical_harmonics(directions, xp=jnp):
    """The real ones of degrees 0 to 2, each with a mean square of 1."""
    x, y, z = xp.moveaxis(directions, -1, 0)
    second = x * y, y * z, (3 * z**2 - 1) / 12**0.5, x * z, (x**2 - y**2) / 2
    first = (3**0.5 * each for each in (y, z, x))
    return xp.stack([xp.ones_like(x), *first, *(15**0.5 * each for each in second)], -1)


def gaunt_coefficients():
    """The means of products of three harmonics, by a quadrature that is exact for them."""
    heights, weights = np.polynomial.legendre.leggauss(4)
    z, azimuth = np.meshgrid(heights, np.arange(8) * np.pi / 4)
    radius = np.sqrt(1 - z**2)
    points = np.stack([radius * np.cos(azimuth), radius * np.sin(azimuth), z], -1)
    return np.einsum("h,ahi,ahj,ahk->ijk", weights / 16, *[spherical_harmonics(points, np)] * 3)


def equivariant_layer(scale):
    """An interatomic potential's convolution: a tensor product on each edge, summed by atom."""
    atoms, neighbours, channels = scaled(16384, scale), 16, 32
    degrees, gaunt = np.repeat([0, 1, 2], [1, 3, 5]), jnp.asarray(gaunt_coefficients())

    def layer(learned, features, edges, senders, receivers):
        hidden_weights, radial_weights, mixing = learned
        lengths = jnp.linalg.norm(edges, axis=-1, keepdims=True)
        basis = jnp.sinc(lengths * jnp.arange(1, 9) / 5)
        radial = jnp.einsum("eh,hcl->ecl", jax.nn.silu(basis @ hidden_weights), radial_weights)
        harmonics = spherical_harmonics(edges / lengths)
        messages = jnp.einsum("ijk,eci,ej->eck", gaunt, features[senders], harmonics)
        summed = jax.ops.segment_sum(messages * radial[..., degrees], receivers, atoms)
        mixed = jnp.einsum("ack,kcd->adk", summed / neighbours**0.5, mixing[degrees])
        return features + mixed * jax.nn.sigmoid(mixed[..., :1])

    shapes = (8, 64), (64, channels, 3), (3, channels, channels)
    learned = tuple(normal(seed, *shape) / 6 for seed, shape in enumerate(shapes))
    receivers = np.repeat(np.arange(atoms), neighbours)
    senders = np.random.default_rng(3).permutation(receivers)
    graph = normal(4, len(senders), 3), jnp.asarray(senders), jnp.asarray(receivers)
    return layer, (learned, normal(5, atoms, channels, 9), *graph)


def gaussian_processes(scale):
    """The evidence of many short light curves, and its gradient by each one's hyperparameters."""
    curves, points = scaled(65536, scale), 24

    def log_evidence(logarithms, times, values):
        variance, length, noise = jnp.exp(logarithms)
        distance = 3**0.5 * jnp.abs(times[:, None] - times) / length
        covariance = variance * (1 + distance) * jnp.exp(-distance) + noise * jnp.eye(points)
        factor = jnp.linalg.cholesky(covariance)
        fit = values @ cho_solve((factor, True), values)
        return -fit / 2 - jnp.log(jnp.diag(factor)).sum() - points / 2 * jnp.log(2 * jnp.pi)

    logarithms = jnp.log(jnp.array([1.0, 2.0, 0.1])) + 0.2 * normal(0, curves, 3)
    times = jnp.arange(points) + 0.3 * normal(1, curves, points)
    values = jnp.sin(times / 2) + 0.3 * normal(2, curves, points)
    return jax.vmap(jax.value_and_grad(log_evidence)), (logarithms, times, values)


def gaussian_mixtures(scale):
    """Ten steps of expectation-maximisation on each of many small data sets."""
    sets, points, components, dimensions = scaled(4096, scale), 256, 3, 4

    def fit(data):
        def improve(_, mixture):
            weights, means, covariances = mixture
            densities = jax.vmap(multivariate_normal.logpdf, (None, 0, 0))(data, means, covariances)
            shares = jax.nn.softmax(jnp.log(weights)[:, None] + densities, axis=0)
            counts = shares.sum(1)
            means = shares @ data / counts[:, None]
            offsets = data - means[:, None]
            scatter = jnp.einsum("kn,kni,knj->kij", shares, offsets, offsets)
            ridge = 1e-3 * jnp.eye(dimensions)
            return counts / points, means, scatter / counts[:, None, None] + ridge

        spheres = jnp.tile(jnp.eye(dimensions), (components, 1, 1))
        start = jnp.full(components, 1 / components), data[:components], spheres
        return lax.fori_loop(0, 10, improve, start)

    centres = 5 * jnp.eye(components, dimensions)[np.arange(points) % components]
    return jax.vmap(fit), (centres + normal(0, sets, points, dimensions),)


def peak_fits(scale):
    """Levenberg-Marquardt: a Gaussian peak on a sloping baseline, fitted to each spectrum."""
    spectra, x = scaled(65536, scale), jnp.linspace(-4, 4, 32)
    guess = jnp.array([1.0, 0.0, 1.0, 0.0, 0.0])

    def model(parameters):
        height, centre, width, level, slope = parameters
        return height * jnp.exp(-(((x - centre) / width) ** 2) / 2) + level + slope * x

    def fit(spectrum):
        def cost(parameters):
            return jnp.sum((model(parameters) - spectrum) ** 2) / 2

        def is_unfinished(state):
            parameters, _, count = state
            return (jnp.linalg.norm(jax.grad(cost)(parameters)) > 1e-5) & (count < 30)

        def improve(state):
            parameters, damping, count = state
            jacobian = jax.jacfwd(model)(parameters)
            curvature = jacobian.T @ jacobian
            damped = curvature + damping * jnp.diag(jnp.diag(curvature))
            downhill = jacobian.T @ (spectrum - model(parameters))
            trial = parameters + jnp.linalg.solve(damped, downhill)
            is_better = cost(trial) < cost(parameters)
            damping *= jnp.where(is_better, 0.2, 5.0)
            return jnp.where(is_better, trial, parameters), damping, count + 1

        return lax.while_loop(is_unfinished, improve, (guess, 0.1, 0))[0]

    truth = guess + jnp.array([0.1, 0.3, 0.1, 0.1, 0.02]) * normal(0, spectra, 5)
    return jax.vmap(fit), (jax.vmap(model)(truth) + 0.02 * normal(1, spectra, len(x)),)


def material_points(scale):
    """A step of the material point method on a neo-Hookean solid: to the grid, and back."""
    particles, cells = scaled(2**20, scale), 64
    dx, dt, shear, lame = 1 / cells, 1e-4, 400.0, 400.0
    stencil = np.array(list(itertools.product(range(3), repeat=3)))

    def step(positions, velocities, affine, deformation):
        corner = jnp.floor(positions / dx - 0.5)
        local = positions / dx - corner
        splines = jnp.stack(
            [(1.5 - local) ** 2 / 2, 0.75 - (local - 1) ** 2, (local - 0.5) ** 2 / 2]
        )
        weights = jnp.einsum("ip,jp,kp->pijk", *jnp.moveaxis(splines, -1, 0)).reshape(-1, 27, 1)
        nodes = ((corner.astype(int)[:, None] + stencil) * cells ** np.arange(3)).sum(-1)
        offsets = (stencil - local[:, None]) * dx

        deformation = (jnp.eye(3) + dt * affine) @ deformation
        inverse, volume = jnp.linalg.inv(deformation).mT, jnp.linalg.det(deformation)
        piola = shear * (deformation - inverse) + lame * jnp.log(volume)[:, None, None] * inverse
        momentum_gradient = affine - 4 * dt / dx**2 * piola @ deformation.mT

        momenta = velocities[:, None] + jnp.einsum("pab,pnb->pna", momentum_gradient, offsets)
        grid_momenta = jnp.zeros((cells**3, 3)).at[nodes].add(weights * momenta)
        grid_masses = jnp.zeros((cells**3, 1)).at[nodes].add(weights)
        grid = grid_momenta / jnp.maximum(grid_masses, 1e-10) + dt * jnp.array([0, 0, -9.81])

        gathered = weights * grid[nodes]
        velocities = gathered.sum(1)
        affine = 4 / dx**2 * jnp.einsum("pna,pnb->pab", gathered, offsets)
        return positions + dt * velocities, velocities, affine, deformation

    positions = jnp.asarray(np.random.default_rng(0).uniform(0.1, 0.9, (particles, 3)), float)
    deformation = jnp.eye(3) + 0.05 * normal(3, particles, 3, 3)
    return step, (positions, normal(1, particles, 3), normal(2, particles, 3, 3), deformation)


def mixture_of_experts(scale):
    """A layer that sends each token to two of 64 small experts, which compute in bf16."""
    tokens, experts, width = scaled(65536, scale), 64, 128

    def layer(learned, x, affinities):
        up, down = (each.astype(jnp.bfloat16) for each in learned)
        gates, chosen = lax.top_k(jax.nn.softmax(affinities), 2)
        order, sizes = jnp.argsort(chosen.ravel()), jnp.bincount(chosen.ravel(), length=experts)
        hidden = jax.nn.gelu(lax.ragged_dot(x.astype(jnp.bfloat16)[order // 2], up, sizes))
        results = lax.ragged_dot(hidden, down, sizes)[jnp.argsort(order)]
        return x + (gates[..., None] * results.reshape(tokens, 2, width)).sum(1)

    learned = normal(0, experts, width, 2 * width) / 11, normal(1, experts, 2 * width, width) / 16
    return layer, (learned, normal(2, tokens, width), normal(3, tokens, experts))


def relational_layer(scale):
    """A graph network's convolution, with a matrix for each kind of edge."""
    nodes, edges, relations, width = scaled(50_000, scale), scaled(500_000, scale), 40, 64

    def layer(weights, features, senders, receivers, kinds):
        messages = jnp.einsum("eij,ej->ei", weights[kinds], features[senders])
        return features + jnp.tanh(jax.ops.segment_sum(messages, receivers, nodes))

    rng = np.random.default_rng(0)
    graph = (jnp.asarray(rng.integers(each, size=edges)) for each in (nodes, nodes, relations))
    return layer, (normal(1, relations, width, width) / 25, normal(2, nodes, width), *graph)


def surface_normals(scale):
    """The plane through each point's 16 neighbours, as a projector, and how flat they lie."""

    def fit(points):
        centred = points - points.mean(0)
        spreads, axes = jnp.linalg.eigh(centred.T @ centred)
        return jnp.outer(axes[:, 0], axes[:, 0]), spreads[0] / spreads.sum()

    return jax.vmap(fit), (normal(0, scaled(500_000, scale), 16, 3) * jnp.array([1, 1, 0.1]),)


def corotated_elasticity(scale):
    """The forces on a tetrahedron's corners, from its deformation less the nearest rotation."""

    def forces(edges, rest):
        deformation = edges @ (inverse := jnp.linalg.inv(rest))
        u, stretches, vt = jnp.linalg.svd(deformation)
        stress = 2 * (deformation - u @ vt) + (stretches - 1).sum() * u @ vt
        return -jnp.linalg.det(rest) / 6 * stress @ inverse.T

    count = scaled(200_000, scale)
    edges, rest = (jnp.eye(3) + 0.1 * normal(seed, count, 3, 3) for seed in (0, 1))
    return jax.vmap(forces), (edges, rest)


def rubber_tetrahedra(scale):
    """What Newton's method needs of a rubber mesh: the nodes' forces, and each cell's stiffness."""
    nodes, rest = scaled(100_000, scale), jnp.eye(4, 3, -1)
    cells = np.arange(5 * nodes)[:, None] // 5 + np.array([0, 1, 47, 2209])

    def energy(displacements):
        corners = rest + displacements
        deformation = (corners[1:] - corners[0]).T
        stretch = deformation.T @ deformation
        volume = jnp.linalg.slogdet(deformation)[1]
        return jnp.trace(stretch) + jnp.trace(jnp.linalg.inv(stretch)) + 5 * volume**2

    def assemble(displacements, cells):
        own = displacements[cells]
        forces = jnp.zeros_like(displacements).at[cells].add(jax.vmap(jax.grad(energy))(own))
        return forces, jax.vmap(jax.hessian(energy))(own)

    return assemble, (0.05 * normal(0, nodes, 3), jnp.asarray(cells % nodes))


PROGRAMS = {
    "robot_arm": Program(robot_arm),
    "robot_arm/grad": Program(robot_arm).gradient(),
    "equivariant_layer": Program(equivariant_layer),
    "equivariant_layer/grad": Program(equivariant_layer).gradient(),
    "gaussian_processes": Program(gaussian_processes),
    "gaussian_mixtures": Program(gaussian_mixtures),
    "peak_fits": Program(peak_fits, x64=True),
    "material_points": Program(material_points),
    "mixture_of_experts": Program(mixture_of_experts),
    "mixture_of_experts/grad": Program(mixture_of_experts).gradient(),
    "relational_layer": Program(relational_layer),
    "relational_layer/grad": Program(relational_layer).gradient(),
    "surface_normals": Program(surface_normals),
    "corotated_elasticity": Program(corotated_elasticity),
    "rubber_tetrahedra": Program(rubber_tetrahedra),
}
