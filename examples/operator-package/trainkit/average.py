import copy

import torchpipe as tp


class Average(tp.PerUpdate):
    """Keep a moving average of a model's weights in ``module``, and end the run on it."""

    works_on = "weights"

    def __init__(self, model, decay=0.999):
        self.model = model
        self.decay = decay
        # Made here and not in reset, so that an Epoch can be given it before the run.
        self.module = copy.deepcopy(model).requires_grad_(False)

    def reset(self):
        self.module.to(next(self.model.parameters()).device)

    def op(self, parameters):
        for average, parameter in zip(self.module.parameters(), self.model.parameters()):
            average.lerp_(parameter, 1 - self.decay)
        for copied, buffer in zip(self.module.buffers(), self.model.buffers()):
            copied.copy_(buffer)

    def end_run(self):
        trained = copy.deepcopy(self.model.state_dict())
        self.model.load_state_dict(self.module.state_dict())
        return lambda: self.model.load_state_dict(trained)
