"""Makes torch report itself as the CPU build, which Piton requires and PyPI does not offer.

This file becomes `sitecustomize` in the processes that tests start, so it must not import torch.
"""

import sys
from importlib.machinery import PathFinder, SourceFileLoader


class _WithoutCuda(SourceFileLoader):
    def exec_module(self, module):
        super().exec_module(module)
        module.cuda = None

    @classmethod
    def find_spec(cls, name, path, target=None):
        if name != "torch.version":
            return None
        spec = PathFinder.find_spec(name, path)
        spec.loader = cls(name, spec.origin)
        return spec


sys.meta_path.insert(0, _WithoutCuda)
