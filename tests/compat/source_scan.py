"""Which of upstream's private names a source file uses, and whether those that are declared still exist."""

import ast
import inspect
import re
import sys
from functools import cache, cached_property
from pathlib import Path
from pkgutil import resolve_name

from packaging.version import Version

import rngparity
from rngparity.compat.names import INTERNAL_PACKAGES, NAMES, OBJECT_ATTRIBUTES, ONLY_SINCE, TESTED_ON
from rngparity.compat.versions import installed_versions

PACKAGE = Path(rngparity.__file__).parent
_LIBRARIES = ("torch.utils._pytree", "rngparity", "__future__")
_OF_NAMED_TUPLES = {"_asdict", "_field_defaults", "_fields", "_make", "_replace"}
_TAKE_A_NAME = {"getattr", "hasattr", "setattr", "delattr", "get", "patched", "replaced", "patch_for_good"}


def is_underscored(name):
    return re.fullmatch(r"_\w*[^\W_]_?", name) is not None


def is_within(path, *prefixes):
    return any(f"{path}.".startswith(f"{prefix}.") for prefix in prefixes)


def is_private(path):
    underscored = any(map(is_underscored, path.split(".")))
    return (underscored or is_within(path, *INTERNAL_PACKAGES)) and not is_within(path, *_LIBRARIES)


class Source:
    def __init__(self, name, text):
        self.name, self.nodes = name, list(ast.walk(ast.parse(text)))

    def of_kind(self, *kinds):
        return [node for node in self.nodes if isinstance(node, kinds)]

    @cached_property
    def imports(self):
        """Each local name that an import binds, with the dotted path that it stands for."""
        found = []
        for node in self.of_kind(ast.Import, ast.ImportFrom):
            for alias in node.names:
                if isinstance(node, ast.ImportFrom):
                    found.append((alias.asname or alias.name, f"{node.module}.{alias.name}"))
                elif alias.asname:
                    found.append((alias.asname, alias.name))
                else:
                    found += [(alias.name, alias.name), (alias.name.partition(".")[0],) * 2]
        return dict(found)

    def path_of(self, node):
        if isinstance(node, ast.Attribute):
            owner = self.path_of(node.value)
            return owner and f"{owner}.{node.attr}"
        return self.imports.get(node.id) if isinstance(node, ast.Name) else None

    @cached_property
    def strings(self):
        return {node.value for node in self.of_kind(ast.Constant) if isinstance(node.value, str)}

    @cached_property
    def paths(self):
        """Dotted paths that begin at an import, or that a string spells out."""
        spelled = {text for text in self.strings if re.fullmatch(r"(torch|thunder)(\.\w+)+", text)}
        reached = {self.path_of(node) for node in self.of_kind(ast.Attribute)}
        return set(filter(None, {*self.imports.values(), *spelled, *reached}))

    @cached_property
    def attributes(self):
        """Underscored attributes of objects whose origin the text does not tell, less the file's own."""
        own = {node.name for node in self.of_kind(ast.FunctionDef)} | _OF_NAMED_TUPLES
        found = set()
        for node in self.of_kind(ast.Attribute):
            if ast.unparse(node.value) in ("self", "cls", "super()"):
                own.add(node.attr)
            elif self.path_of(node) is None:
                found.add(node.attr)
        reads = [node for node in self.of_kind(ast.Subscript) if isinstance(node.ctx, ast.Load)]
        keys = [node.slice for node in reads if "vars(" in ast.unparse(node.value)]
        for call in self.of_kind(ast.Call):
            if ast.unparse(call.func).rpartition(".")[2] in _TAKE_A_NAME:
                keys += call.args[:2]
        found |= {key.value for key in keys if isinstance(key, ast.Constant) and isinstance(key.value, str)}
        return set(filter(is_underscored, found - own))

    @cached_property
    def words(self):
        keywords = {node.arg for node in self.of_kind(ast.keyword)}
        return (
            {node.attr for node in self.of_kind(ast.Attribute)}
            | keywords
            | self.strings
            | {f.name for f in self.of_kind(ast.FunctionDef)}
        )


@cache
def sources():
    """The simulator keeps its own private names."""
    files = {file.relative_to(PACKAGE).as_posix(): file for file in sorted(PACKAGE.rglob("*.py"))}
    skipped = ("simulator/", "compat/names.py")
    return [Source(name, file.read_text()) for name, file in files.items() if not name.startswith(skipped)]


def declared(table):
    return [f"{owner}.{name}" for owner, names in table.items() for name in names.split()]


def last_part(path):
    return path.rpartition(".")[2]


def undeclared_in(source):
    known = declared(NAMES) + declared(OBJECT_ATTRIBUTES)
    last_parts = set(map(last_part, known))

    def is_declared(path):
        for name in known:
            further = path.removeprefix(name).split(".") if is_within(path, name) else None
            if is_within(name, path) or (further and set(filter(is_underscored, further)) <= last_parts):
                return True
        return False

    paths = {path for path in source.paths if is_private(path) and not is_declared(path)}
    return sorted(paths | (source.attributes - last_parts))


def users_of(name):
    by_path = [s.name for s in sources() if any(is_within(path, name) for path in s.paths)]
    return by_path or [s.name for s in sources() if last_part(name) in s.words]


def package_of(name):
    root = name.partition(".")[0]
    return "python" if root in sys.stdlib_module_names else root.removesuffix("_direct")


def can_be_looked_up(name):
    try:
        resolve_name(name)
    except (ImportError, AttributeError):
        return False
    return True


def is_set_by_its_module(name):
    module, _, attribute = name.rpartition(".")
    if not can_be_looked_up(module):
        return False
    text = inspect.getsource(resolve_name(module))
    return (
        re.search(rf'\b{attribute}(: .*)? = |__setattr__\("{attribute}"|def {attribute}\(self\)', text)
        is not None
    )


def gone(names):
    """A line for each of these declared names that upstream no longer has."""
    lines = []
    for name in names:
        since = ONLY_SINCE.get(last_part(name))
        if since and installed_versions()[package_of(name)] < Version(since):
            continue
        exists = is_set_by_its_module if name in declared(OBJECT_ATTRIBUTES) else can_be_looked_up
        if not exists(name):
            users, package = ", ".join(users_of(name)), package_of(name)
            lines.append(
                f"{name} is gone. It is used by {users}, and was tested on {package} {TESTED_ON[package]}."
            )
    return lines


def patches_in(source):
    """What the file changes in another package without the help of `compat.patches`."""
    targets = [source.path_of(n) for n in source.of_kind(ast.Attribute) if isinstance(n.ctx, ast.Store)]
    for call in source.of_kind(ast.Call):
        if ast.unparse(call.func) == "setattr":
            owner = call.args[0]
            targets.append("a module" if ast.unparse(owner) == "module" else source.path_of(owner))
    targets += [path for path in source.imports.values() if is_within(path, "unittest.mock")]
    return sorted({path for path in targets if path and not is_within(path, "rngparity")})
