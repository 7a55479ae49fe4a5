"""One client API for the queue-runtime broker, Azure Service Bus and AWS SQS.

The public names are listed in `__init__.pyi`. Each is imported on first use, because the command
line and the pytest plugin import this package whether or not they need it.
"""

import lazy_loader as _lazy_loader

__getattr__, __dir__, __all__ = _lazy_loader.attach_stub(__name__, __file__)
