"""PPO. It needs `pip install gymnasium`.

Each epoch plays, and then learns four times from what it saw. The Feed reads the buffer as it is when each Epoch
starts. The buffer is in every checkpoint, and each epoch resets the environments from torch's generator, so with a
`run_dir` the run resumes exactly, even in the middle of an Epoch.
"""

import gymnasium
import torch
import torch.nn.functional as F
from torch import nn
from torch.distributions import Categorical

import torchpipe as tp

tp.seed(0)


def mlp(inputs, width, outputs):
    return nn.Sequential(nn.Flatten(), nn.Linear(inputs, width), nn.Tanh(), nn.Linear(width, outputs))


STEPS, WORLDS = 128, 8
worlds = gymnasium.make_vec("CartPole-v1", WORLDS, "sync", vector_kwargs={"autoreset_mode": "SameStep"})
agent = nn.ModuleDict({"policy": mlp(4, 32, 2), "value": mlp(4, 32, 1)})
opt = torch.optim.Adam(agent.parameters(), 0.01)


class Play(tp.Operation):
    def __init__(self):
        self.buffer = {name: torch.zeros(STEPS * WORLDS) for name in ("action", "log_prob", "advantage", "gain")}
        self.buffer["state"] = torch.zeros(STEPS * WORLDS, 4)

    @torch.no_grad()
    def forward(self, _):
        state, steps = torch.tensor(worlds.reset(seed=int(torch.randint(2**31, ())))[0]), []
        for _ in range(STEPS):
            choice = Categorical(logits=agent["policy"](state))
            action = choice.sample()
            following, reward, fell, cut, _ = worlds.step(action.numpy())
            steps.append({"state": state, "action": action, "log_prob": choice.log_prob(action)})
            steps[-1] |= {"reward": 0.1 * torch.tensor(reward), "goes_on": torch.tensor(~(fell | cut))}
            state = torch.tensor(following)
        advantage, next_value = 0, agent["value"](state)[:, 0]
        for step in reversed(steps):  # generalised advantage estimation
            value = agent["value"](step["state"])[:, 0]
            advantage = step["reward"] - value + 0.98 * step["goes_on"] * (next_value + 0.9 * advantage)
            step["advantage"], step["gain"], next_value = advantage, advantage + value, value
        self.load_state_dict({name: torch.cat([step[name] for step in steps]) for name in self.buffer})
        return sum((~step["goes_on"]).sum() for step in steps)

    def state_dict(self):
        return self.buffer

    def load_state_dict(self, state):
        for name, column in self.buffer.items():
            column.copy_(state[name])


def clipped_loss(agent, batch):
    choice = Categorical(logits=agent["policy"](batch["state"]))
    ratio = (choice.log_prob(batch["action"]) - batch["log_prob"]).exp()
    advantage = (batch["advantage"] - batch["advantage"].mean()) / (batch["advantage"].std() + 1e-8)
    gain = torch.min(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage).mean()
    error = F.mse_loss(agent["value"](batch["state"])[:, 0], batch["gain"])
    return -gain + 0.5 * error - 0.01 * choice.entropy().mean()


play = Play()
learn = tp.ZeroGrad(opt) ** tp.Backward() ** tp.ClipGrad(0.5) ** tp.Optimize(opt)
train = tp.Epoch(tp.Step(forward=clipped_loss) ** learn, agent, tp.Feed(play.buffer, 256, shuffle=True))

history = tp.Loop(play ** tp.Log("falls"), tp.Repeat(4, train), epochs=8).run()
