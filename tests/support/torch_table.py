"""The table model as a Transformers model, for the scripts that record Transformers' output."""

import numpy as np
import torch
import transformers
from transformers.modeling_outputs import CausalLMOutput

from support.table_model import TableModel


class TorchTable(transformers.PreTrainedModel, transformers.GenerationMixin):
    config_class = transformers.PretrainedConfig

    def __init__(self):
        self.table = TableModel()
        super().__init__(self.config_class(vocab_size=self.table.vocab_size, num_hidden_layers=1))
        self.device_anchor = torch.nn.Parameter(torch.zeros(1))

    def forward(self, input_ids, **_):
        logits = np.stack([self.table.logits(row) for row in input_ids.tolist()])
        return CausalLMOutput(logits=torch.from_numpy(logits)[:, None])
