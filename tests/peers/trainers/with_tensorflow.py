import common
import tensorflow as tf

tf.config.threading.set_intra_op_parallelism_threads(1)
random, shape = tf.random.Generator.from_seed(0), (common.WIDTH, common.WIDTH)
weights, momentum, step = tf.Variable(random.normal(shape) / 20), tf.Variable(tf.zeros(shape)), tf.Variable(0)
checkpoint = tf.train.Checkpoint(weights=weights, momentum=momentum, step=step, random=random)
manager = tf.train.CheckpointManager(checkpoint, common.OUT, max_to_keep=3)
checkpoint.restore(manager.latest_checkpoint)
common.resumed(step)
while step < common.STEPS:
    batch = random.normal((4, common.WIDTH))
    with tf.GradientTape() as tape:
        loss = tf.reduce_mean(tf.square(tf.tanh(batch @ weights) - batch))
    momentum.assign(0.9 * momentum + tape.gradient(loss, weights))
    weights.assign_sub(0.1 * momentum)
    step.assign_add(1)
    common.pace()
    if step % common.SAVE_EVERY == 0:
        manager.save()
common.report([weights.numpy()])
