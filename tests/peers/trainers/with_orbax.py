import common
import jax
import jax.numpy as jnp
import numpy
import orbax.checkpoint as ocp


@jax.jit
def train(state):
    key, drawn = jax.random.split(state["key"])
    batch = jax.random.normal(drawn, (4, common.WIDTH))
    gradient = jax.grad(lambda weights: jnp.square(jnp.tanh(batch @ weights) - batch).mean())(state["weights"])
    momentum = 0.9 * state["momentum"] + gradient
    return {"key": key, "momentum": momentum, "weights": state["weights"] - 0.1 * momentum}


key, shape = jax.random.PRNGKey(0), (common.WIDTH, common.WIDTH)
state = {"key": key, "momentum": jnp.zeros(shape), "weights": jax.random.normal(key, shape) / 20}
manager = ocp.CheckpointManager(common.OUT, options=ocp.CheckpointManagerOptions(max_to_keep=2))
start = manager.latest_step() or 0
if start:
    state = manager.restore(start, args=ocp.args.StandardRestore(state))
common.resumed(start)
for step in range(start + 1, common.STEPS + 1):
    state = train(state)
    common.pace()
    if step % common.SAVE_EVERY == 0:
        manager.save(step, args=ocp.args.StandardSave(state))
manager.close()
common.report([numpy.asarray(state["weights"])])
