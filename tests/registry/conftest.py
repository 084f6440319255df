from tests.support.gateway import gateway
from tests.support.versions import shelf

__all__ = ["gateway", "shelf"]
