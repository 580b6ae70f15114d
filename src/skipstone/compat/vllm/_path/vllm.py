"""What `import vllm` finds when this folder is on the path. It replaces itself with the alias."""

import sys

from skipstone.compat.vllm import install_alias

del sys.modules[__name__]
install_alias()
