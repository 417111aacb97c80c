"""Initial weights for a layer that transformers builds but does not know.

`from_pretrained` builds a model on the meta device, gives uninitialised memory to the parameters
that the checkpoint lacks, and initialises those of the classes that it knows. Being an `nn.LSTM`
would make Dynamo refuse the layer, so it acts on the mark that transformers sets afterwards.
"""

from typing import Any

from torch import Tensor, nn

from cwt_ext._torch_compat import was_written

_MARK = "_is_hf_initialized"


class DeferredInit(nn.Module):
    #: Built on the meta device, and given no values since.
    _deferred = False

    def _initialise(self, parameter: Tensor) -> None:
        raise NotImplementedError

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name == _MARK and value and self._deferred:
            for parameter in self.parameters():
                # Whatever was loaded has the mark, and the model's own code may have set the rest.
                if not getattr(parameter, _MARK, False) and not was_written(parameter):
                    self._initialise(parameter)

    def _load_from_state_dict(self, state: Any, prefix: str, *rest: Any) -> None:
        super()._load_from_state_dict(state, prefix, *rest)
        if any(prefix + name in state for name, _ in self.named_parameters()):
            self._deferred = False
