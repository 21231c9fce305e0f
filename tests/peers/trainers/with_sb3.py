import glob

import common
import torch
from stable_baselines3 import DQN
from stable_baselines3.common.callbacks import CheckpointCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize


class Saver(CheckpointCallback):
    def _on_step(self):
        common.pace()
        return super()._on_step()


torch.set_num_threads(1)
cartpole = make_vec_env("CartPole-v1", seed=0)
start = max((int(path.split("_")[-2]) for path in glob.glob(f"{common.OUT}/*_steps.zip")), default=0)
if start:
    cartpole = VecNormalize.load(f"{common.OUT}/rl_model_vecnormalize_{start}_steps.pkl", cartpole)
    model = DQN.load(f"{common.OUT}/rl_model_{start}_steps.zip", cartpole)
    model.load_replay_buffer(f"{common.OUT}/rl_model_replay_buffer_{start}_steps.pkl")
else:
    model = DQN("MlpPolicy", VecNormalize(cartpole), buffer_size=50_000, learning_starts=4, seed=0)
common.resumed(model.num_timesteps)
saver = Saver(common.SAVE_EVERY, common.OUT, save_replay_buffer=True, save_vecnormalize=True)
model.learn(common.STEPS - start, callback=saver, reset_num_timesteps=False)
common.report_torch(model.policy)
