"""A task whose states and actions do not count from zero. The format 1 folders name this file."""

import gymnasium


class Shifted(gymnasium.Env):
    """Action 1 pays in state 7, and action −1 in state 8."""

    observation_space = gymnasium.spaces.Discrete(2, start=7)
    action_space = gymnasium.spaces.Discrete(3, start=-1)

    def reset(self, seed=None, options=None):
        self.state = 7
        return self.state, {}

    def step(self, action):
        reward = 1.0 if action == {7: 1, 8: -1}[self.state] else -1.0
        self.state = 15 - self.state
        return self.state, reward, False, False, {}


gymnasium.register("Shifted-v0", Shifted)
