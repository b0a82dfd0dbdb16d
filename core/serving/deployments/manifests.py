"""Reads the containers of Compose files and Kubernetes manifests, with each value's place."""

import re
from collections.abc import Iterator

import yaml
from yaml import MappingNode, Node, ScalarNode, SequenceNode

from rocmtune.core import secrets
from rocmtune.core.serving.deployments import launchers, shell, shell_syntax
from rocmtune.core.serving.deployments.expansion import Expander
from rocmtune.core.serving.deployments.state import Reading, Scope, Variable
from rocmtune.core.serving.deployments.text import Place, Text, Word, slot_at
from rocmtune.core.session.origin import Quoting, Slot, Span, WordSite

_PROPERTIES = re.compile(r"(?:[&!]\S*\s+)*")
_ESCAPE = re.compile(r"\\(?:x..|u.{4}|U.{8}|.)")
_REFERENCE = re.compile(r"\$\$|\$\(([A-Za-z_][\w.-]*)\)")
_QUOTED = re.compile(r"""'([^']*)'|"((?:\\.|[^"\\])*)"|\\(.)|[^'"\\]+|.""", re.DOTALL)
_STYLES: dict[str | None, Quoting] = {None: "yaml-plain", "'": "yaml-single", '"': "yaml-double"}
_NOT_SERVING = ("initContainers", "healthcheck", "lifecycle", "metadata", "status", "build")


def read(reading: Reading, text: Text, scope: Scope) -> None:
    """Adds the command of each container in a YAML or JSON text to the reading."""
    if helm := re.search(r"\{\{-? *(\.|include\b|if\b|range\b|toYaml\b)", text.value):
        reading.move_to(text[helm.start() :])
        raise reading.error("this is a Helm template; give the output of `helm template` instead")
    # YAML allows no NUL, which marks unknown values, and a no-break space does not indent.
    plain = text.value.replace("\0", "\ue000").replace("\xa0", " ")
    try:
        documents = [each for each in yaml.compose_all(plain, yaml.SafeLoader) if each]
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        reading.move_to(text[min(mark.index if mark else 0, len(plain) - 1) :])
        cause = re.sub(r"""\s*['"].{4,}['"]""", "", getattr(error, "problem", None) or "")
        cause = cause.removesuffix(", but found")
        raise reading.error(f"not valid YAML: {cause or 'it holds a control character'}") from None
    _Manifest(reading, text, scope, documents).read()


class _Manifest:
    def __init__(self, reading: Reading, text: Text, host: Scope, documents: list[Node]) -> None:
        self._reading, self._text, self._host, self._documents = reading, text, host, documents
        self._seen: set[int] = set()
        self._config_maps: dict[str, dict[str, Node]] = {}

    def read(self) -> None:
        everything = [found for each in self._documents for found in self._mappings(each, ())]
        for _, node in everything:
            self._take_note_of(self._fields(node))
        for path, node in everything:
            fields = self._fields(node)
            if fields.keys() & {"command", "args", "entrypoint"} and not _is_aside(path):
                self._container(path, node)

    def _mappings(
        self, node: Node, path: tuple[str, ...]
    ) -> Iterator[tuple[tuple[str, ...], MappingNode]]:
        """Yields each mapping once, with the keys that lead to it."""
        if id(node) in self._seen:
            return
        self._seen.add(id(node))
        if isinstance(node, MappingNode):
            yield path, node
            for key, value in node.value:
                yield from self._mappings(value, (*path, _string(key)))
        for item in _items(node):
            yield from self._mappings(item, path)

    def _fields(self, node: Node | None) -> dict[str, Node]:
        """Returns a mapping's entries, with those that `<<` merges into it."""
        found: dict[str, Node] = {}
        for key, value in node.value if isinstance(node, MappingNode) else ():
            if key.value != "<<":
                found[_string(key)] = value
                continue
            self._reading.spend(steps=1)
            for merged in _items(value) or [value]:
                found = self._fields(merged) | found
        return found

    def _take_note_of(self, fields: dict[str, Node]) -> None:
        """Remembers the secrets anywhere in the file, and the ConfigMaps."""
        kind = _string(fields.get("kind"))
        data = self._fields(fields.get("data")) | self._fields(fields.get("stringData"))
        if kind == "ConfigMap":
            self._config_maps[_string(self._fields(fields.get("metadata")).get("name"))] = data
        for value in data.values() if kind == "Secret" else ():
            self._reading.mind("SECRET", _string(value))
        self._reading.mind(_string(fields.get("name")), _string(fields.get("value")))

    def _container(self, path: tuple[str, ...], node: MappingNode) -> None:
        fields, scope = self._fields(node), self._host.copy()
        is_compose = "services" in path or (
            "containers" not in path and not fields.keys() & {"args", "env", "name"}
        )
        self._move_to(node)
        scope.label = path[-1] if is_compose and path else _string(fields.get("name"))
        kind = "the Compose service" if is_compose else "the Kubernetes container"
        launchers.in_a_container(scope, f"{kind} {scope.label}".strip())
        scope.folder = _string(fields.get("working_dir") or fields.get("workingDir")) or "."
        syntax = _Compose(self, scope) if is_compose else _Kubernetes(self, scope)
        syntax.read_variables(node)
        entry_point, arguments = (fields.get(key) for key in syntax.keys)
        words = [*syntax.words(entry_point), *syntax.words(arguments)]
        self._move_to(entry_point or arguments or node)
        if entry_point is None:
            image = syntax.text(fields.get("image")).value
            words = launchers.with_entry_point(self._reading, image, words, scope)
        launchers.start(self._reading, words, scope, None, shell.read)

    def _move_to(self, node: Node) -> None:
        self._reading.move_to(self._text[node.start_mark.index : node.start_mark.index + 1])

    def scalar(self, node: Node | None) -> Text:
        """Returns a scalar's value, with each character matched to where it is written."""
        if not isinstance(node, ScalarNode) or node.tag.endswith(":null"):
            return Text()
        written, (at, end) = self._text.value, self._range(node)
        self._reading.spend(len(node.value))
        if node.style in ("|", ">"):
            at = written.find("\n", at) + 1
        at += node.style in ("'", '"')
        places: list[Place | None] = []
        for character in node.value:
            while at < end and not character.isspace() and written[at].isspace():
                at += 1
            escape = _ESCAPE.match(written, at) if node.style == '"' else None
            width = len(escape[0]) if escape else 1 + (node.style == character == "'")
            is_written = escape or character.isspace() == written[at : at + 1].isspace()
            places.append(self._text[at : at + width].place if is_written else None)
            at += width if is_written else 0
        text = Text(node.value.replace("\ue000", "\0"), places)
        if node.style == '"' and "\\\n" in written[node.start_mark.index : end]:
            return Text.of(text.value)
        return text.within(_STYLES[node.style]) if node.style in _STYLES else text

    def _range(self, node: Node) -> tuple[int, int]:
        """Returns where a node's content is written, without its anchor or the space after it."""
        written = self._text.value[node.start_mark.index : node.end_mark.index]
        properties = _PROPERTIES.match(written)
        start = node.start_mark.index
        return start + (properties.end() if properties else 0), start + len(written.rstrip())

    def span(self, node: Node, syntax: Quoting) -> Span | None:
        start, end = self._range(node)
        place = self._text[start:end].place
        quoting = (syntax, "yaml", *place.quoting) if place else ()
        return place and Span(start=place.start, end=place.end, quoting=quoting)

    def lead(self, node: Node) -> tuple[int, str]:
        """Returns where a node's line starts in the source, and what precedes the node on it."""
        place = self._text[node.start_mark.index : node.start_mark.index + 1].place
        at = place.start if place else 0
        start = self._reading.source.rfind("\n", 0, at) + 1
        return start, self._reading.source[start:at]

    def item_site(self, sequence: Node, index: int, syntax: Quoting) -> WordSite | None:
        item = sequence.value[index]
        if (span := self.span(item, syntax)) is None:
            return None
        line_start, lead = self.lead(item)
        if not getattr(sequence, "flow_style", False):
            # An alias has the place of its anchor, which is no item of this list.
            is_an_item = re.fullmatch(r"[\s>]*-\s+", lead)
            site = WordSite(**dict(span), cut=(line_start - 1, span.end), gap=f"\n{lead}")
            return site if is_an_item else None
        before = self.span(sequence.value[index - 1], syntax) if index else None
        cut = (before.end if before else span.start, span.end)
        return WordSite(**dict(span), cut=cut, gap=", ")

    def lines_of(self, first: Node, last: Node | None) -> tuple[int, int, str] | None:
        """Returns the removal of an entry that has lines of its own."""
        start, lead = self.lead(first)
        end = self.span(last, "yaml") if last else None
        is_alone = end and re.match(r"[ \t]*(#.*)?(\n|$)", self._reading.source[end.end :])
        return (start - 1, end.end, "") if end and is_alone and not lead.strip(" ->") else None

    def slot_of_entry(
        self, mapping: Node | None, key: str, form: str, syntax: Quoting
    ) -> Slot | None:
        """Returns the slot that takes the place of a mapping's key together with its value."""
        for name, value in mapping.value if isinstance(mapping, MappingNode) else ():
            if _string(name) == key:
                whole = ScalarNode("", "", name.start_mark, value.end_mark)
                return slot_at(self.span(whole, syntax), form)
        return None

    def slot_for_more(self, container: MappingNode, key: str, syntax: Quoting) -> Slot | None:
        """Returns the place for new variables, which may need a list of their own."""
        listed = self._fields(container).get(key)
        is_a_list = syntax == "kubernetes" or isinstance(listed, SequenceNode)
        entry = "{pair}" if is_a_list else "{name}: {value}"
        in_flow = '{"name": "{name}", "value": {value}}' if syntax == "kubernetes" else entry
        holder = listed or container
        if not isinstance(holder, MappingNode | SequenceNode):
            return None
        if (span := self.span(holder, syntax)) is None:
            return None
        if holder.flow_style:
            brackets = "[]" if is_a_list else "{}"
            around = ("", "") if listed else (f'"{key}": {brackets[0]}', f"{brackets[1]}, ")
            at, form = span.start + 1, f"{in_flow}, "
        else:
            # A container's first key can share its line with the dash of a list.
            anchor = holder.value[0 if listed else -1]
            at, lead = self.lead(anchor[0] if isinstance(anchor, tuple) else anchor)
            around = ("", "") if listed else (f"{lead}{key}:\n", "")
            lead += "" if listed else "  - " if is_a_list else "  "
            if syntax == "kubernetes":
                entry = f"name: {{name}}\n{lead.replace('-', ' ')}value: {{value}}"
            form = f"{lead}{entry}\n"
        opening, closing = around
        return Slot(
            start=at, end=at, quoting=span.quoting, form=form, opening=opening, closing=closing
        )


class _Syntax:
    """Reads the values of one container, in the way of Compose or of Kubernetes."""

    name: Quoting
    keys: tuple[str, str]
    """These keys hold the entry point and its arguments."""

    def __init__(self, manifest: _Manifest, scope: Scope) -> None:
        self._manifest, self._scope = manifest, scope
        self._reading, self._fields = manifest._reading, manifest._fields

    def text(self, node: Node | None) -> Text:
        raise NotImplementedError

    def words(self, node: Node | None) -> list[Word]:
        if node is None or not isinstance(node, SequenceNode):
            tokens = shell_syntax.split(self.text(node))
            return [Word(_unquoted(token.text), token.site, token.site) for token in tokens]
        found = []
        for index, item in enumerate(node.value):
            if not isinstance(item, ScalarNode):
                self._manifest._move_to(item)
                raise self._reading.error("an argument must be a string; put it in quotes")
            site = self._manifest.item_site(node, index, self.name)
            found.append(Word(self.text(item), site, site))
        return found

    def _set(self, name: str, value: Text, slot: Slot | None = None) -> None:
        self._reading.mind(name, value.value)
        if slot and name in self._scope.variables:
            slot = slot.model_copy(update={"removal": None})
        self._scope.variables[name] = Variable(value, slot=slot)


class _Compose(_Syntax):
    name = "compose"
    keys = ("entrypoint", "command")

    def __init__(self, manifest: _Manifest, scope: Scope) -> None:
        super().__init__(manifest, scope)
        host = manifest._host.copy()
        if self._reading.path and (self._reading.home / ".env").is_file():
            for name, variable in launchers.read_env_file(
                self._reading, ".env", has_quotes=True
            ).items():
                if host.inherited(name) is None:
                    host.variables.setdefault(name, variable)
        self._expander = Expander(self._reading, host, lambda text: text.value)

    def text(self, node: Node | None) -> Text:
        return self._expander.text(self._manifest.scalar(node), "compose")

    def read_variables(self, service: MappingNode) -> None:
        manifest, fields = self._manifest, self._fields(service)
        if "extends" in fields:
            self._reading.note("`extends` is not followed; `docker compose config` writes it out")
        files = fields.get("env_file")
        for file in _items(files) or filter(None, [files]):
            name = self.text(self._fields(file).get("path", file)).value
            self._scope.variables |= launchers.read_env_file(self._reading, name, has_quotes=True)
        listed = fields.get("environment")
        for item in _items(listed):
            pair = self.text(item)
            name, equals, _ = pair.value.partition("=")
            slot = slot_at(manifest.span(item, self.name), "{pair}", manifest.lines_of(item, item))
            self._set(name, pair[len(name) + 1 :] if equals else self._of_the_host(name), slot)
        keys = {_string(k): k for k, _ in listed.value} if isinstance(listed, MappingNode) else {}
        for name, value in self._fields(listed).items():
            removal = manifest.lines_of(keys[name], value) if name in keys else None
            # A merged value is shared with other services, so an entry of our own overrides it.
            slot = slot_at(manifest.span(value, self.name), "{value}", removal)
            slot = slot or manifest.slot_of_entry(listed, name, "{name}: {value}", self.name)
            is_null = value.tag.endswith(":null")
            text = self._of_the_host(name) if is_null else self.text(value)
            self._set(name, text, slot if name in keys else None)
        self._scope.new_variables = manifest.slot_for_more(service, "environment", self.name)

    def _of_the_host(self, name: str) -> Text:
        host = self._expander.scope
        if name in host.variables:
            return host.variables[name].text
        return Text.of(launchers.passed_through(self._reading, host, name))


class _Kubernetes(_Syntax):
    name = "kubernetes"
    keys = ("command", "args")

    def text(self, node: Node | None) -> Text:
        def value_of(match: re.Match[str]) -> str:
            if variable := self._scope.variables.get(match[1] or ""):
                return variable.text.value
            # Kubernetes leaves any other as it is, for a shell to take as a command.
            if match[1] and match[1].isupper():
                return self._open(match[1], "is not among the container's variables")
            return match[0] if match[1] else "$"

        return self._manifest.scalar(node).within(self.name).sub(_REFERENCE, value_of)

    def read_variables(self, container: MappingNode) -> None:
        manifest, fields = self._manifest, self._fields(container)
        for source in map(self._fields, _items(fields.get("envFrom"))):
            reference = source.get("configMapRef") or source.get("secretRef")
            name = _string(self._fields(reference).get("name"))
            if "configMapRef" not in source or name not in manifest._config_maps:
                self._scope.notes += (f"the variables of {name} are left out; export them",)
                continue
            for key, node in manifest._config_maps[name].items():
                self._set(_string(source.get("prefix")) + key, Text.of(_string(node)))
        for item in _items(fields.get("env")):
            entry = self._fields(item)
            name, value = _string(entry.get("name")), entry.get("value")
            manifest._move_to(item)
            if "valueFrom" in entry:
                slot = manifest.slot_of_entry(item, "valueFrom", "value: {value}", self.name)
                self._set(name, Text.of(self._from_elsewhere(name, entry["valueFrom"])), slot)
                continue
            removal = manifest.lines_of(item, item.value[-1][1]) if entry else None
            slot = slot_at(manifest.span(value, self.name) if value else None, "{value}", removal)
            key, form = (
                ("value", "value: {value}")
                if value
                else ("name", _name_and_value(item, manifest.lead(item)[1]))
            )
            slot = slot or manifest.slot_of_entry(item, key, form, self.name)
            self._set(name, self.text(value), slot)
        self._scope.new_variables = manifest.slot_for_more(container, "env", self.name)

    def _from_elsewhere(self, name: str, source: Node) -> str:
        """Returns a ConfigMap's value, if the file has it. A Secret's is never read."""
        reference = self._fields(self._fields(source).get("configMapKeyRef"))
        data = self._manifest._config_maps.get(_string(reference.get("name")), {})
        if value := data.get(_string(reference.get("key"))):
            return _string(value)
        return self._open(name, "comes from the cluster")

    def _open(self, name: str, why: str) -> str:
        if secrets.is_secret(name):
            return secrets.reference(name)
        return self._reading.open_value(name, why)


def _name_and_value(item: Node, lead: str) -> str:
    """Returns the form of an entry of `env`, for one that has a name and no value so far."""
    gap = ", " if getattr(item, "flow_style", False) else f"\n{lead.replace('-', ' ')}"
    return f"name: {{name}}{gap}value: {{value}}"


def _is_aside(path: tuple[str, ...]) -> bool:
    """Returns whether the keys lead to a probe, a hook or a template rather than a container."""
    own = path[2:] if path[:1] == ("services",) else path
    return any(key in _NOT_SERVING or key.endswith("Probe") or key.startswith("x-") for key in own)


def _items(node: Node | None) -> list[Node]:
    return list(node.value) if isinstance(node, SequenceNode) else []


def _string(node: Node | None) -> str:
    return str(node.value).replace("\ue000", "\0") if isinstance(node, ScalarNode) else ""


def _unquoted(word: Text) -> Text:
    """Takes the quotes off a word of a command that Compose splits without a shell."""
    parts = []
    for match in _QUOTED.finditer(word.value):
        part = word[slice(*match.span(match.lastindex or 0))]
        if match.lastindex == 2:
            part = part.sub(re.compile(r'\\(["\\$`])'), lambda escape: escape[1])
        quoting: dict[int | None, Quoting] = {1: "single", 2: "double"}
        parts.append(part.within(quoting.get(match.lastindex, "word")))
    return Text.joined(parts)
