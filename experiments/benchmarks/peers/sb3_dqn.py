"""Stable-Baselines3's DQN on Atari. It takes runs one after another, so one run gives its rate."""

import os

import ale_py
import gymnasium
import timing
import torch
from stable_baselines3 import DQN
from stable_baselines3.common.env_util import make_atari_env
from stable_baselines3.common.vec_env import VecFrameStack

STEPS = 80

settings, _ = timing.workload()
assert settings["hidden"] == [512], "the Nature network is fixed"
torch.set_num_threads(len(os.sched_getaffinity(0)))
gymnasium.register_envs(ale_py)
game = settings["env"].removeprefix("envpool/").replace("-v5", "NoFrameskip-v4")
model = DQN(
    "CnnPolicy",
    VecFrameStack(make_atari_env(game, settings["num_envs"], seed=0), 4),
    batch_size=settings["batch_size"],
    buffer_size=settings["replay_size"],
    learning_starts=settings["learning_starts"],
    train_freq=settings["update_every"] // settings["num_envs"],
    target_update_interval=settings["target_every"],
    exploration_initial_eps=0.1,
    exploration_final_eps=0.1,
    seed=0,
)
timing.report(lambda: model.learn(STEPS, reset_num_timesteps=False), STEPS)
