"""A mypy plug-in. Alone, mypy lets `message.get("key")` pass for a key that does not exist.

Nothing checks `"key" in message`, so write that only beside a `message["key"]`.
"""

from mypy.nodes import StrExpr
from mypy.plugin import Plugin
from mypy.plugins.default import DefaultPlugin
from mypy.types import TypedDictType, get_proper_type


class KnownKeys(Plugin):
    def get_method_hook(self, fullname):
        if fullname != "typing.Mapping.get":
            return None
        usual = DefaultPlugin(self.options).get_method_hook(fullname)

        def check(context):
            message, key = get_proper_type(context.type), context.args[0][0]
            if isinstance(message, TypedDictType) and isinstance(key, StrExpr) and key.value not in message.items:
                context.api.fail(f'TypedDict has no key "{key.value}"', key)
            return usual(context)

        return check


def plugin(_version):
    return KnownKeys
