import os

import common
import keras
import numpy


class Watch(keras.callbacks.Callback):
    has_begun = False

    def on_epoch_begin(self, epoch, logs=None):
        if not self.has_begun:
            common.resumed(epoch * common.SAVE_EVERY)
        self.has_begun = True

    def on_train_batch_end(self, batch, logs=None):
        common.pace()


exported = f"{common.OUT}/model.keras"
if os.path.exists(exported):
    keras.saving.load_model(exported)
    print("loaded model.keras", flush=True)
keras.utils.set_random_seed(0)
model = keras.Sequential([keras.Input((common.WIDTH,)), keras.layers.Dense(common.WIDTH)])
model.compile("adam", "mse")
rows = numpy.random.default_rng(0).normal(size=(4 * common.SAVE_EVERY, common.WIDTH))
callbacks = [
    keras.callbacks.BackupAndRestore(f"{common.OUT}/backup"),
    keras.callbacks.ModelCheckpoint(exported),
    Watch(),
]
model.fit(rows, rows, 4, epochs=common.STEPS // common.SAVE_EVERY, shuffle=False, verbose=0, callbacks=callbacks)
common.report(model.get_weights())
