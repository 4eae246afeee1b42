"""SBX's DDPG or SAC on Gymnasium. It takes runs one after another, so one run gives its rate."""

import numpy as np
import timing
from sbx import DDPG, SAC
from stable_baselines3.common.noise import NormalActionNoise

STEPS = 500

settings, _ = timing.workload()
model = (SAC if settings.get("agent") == "sac" else DDPG)(
    "MlpPolicy",
    settings["env"].removeprefix("envpool/"),
    policy_kwargs={"net_arch": settings["hidden"]},
    batch_size=settings["batch_size"],
    buffer_size=settings["replay_size"],
    learning_starts=0,
    train_freq=settings["rollout"],
    gradient_steps=settings["rollout"] // settings["update_every"],
    action_noise=NormalActionNoise(np.zeros(1), np.full(1, settings["sigma"])),
    seed=0,
)
timing.report(lambda: model.learn(STEPS, reset_num_timesteps=False), STEPS)
