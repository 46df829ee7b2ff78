"""Runs a pickle's opcodes on placeholders, to learn what loading it would import.

InvalidPickle means that a real unpickler stops at the same place. Wherever a real one might behave
differently, the walk raises Unchecked. So a caller that refuses Unchecked files has seen every import.
"""

import codecs
from dataclasses import dataclass, field
from pickletools import OpcodeInfo, markobject
from typing import BinaryIO

from initializer.formats.pickles.opcodes import MAX_ARGUMENT_BYTES, Opcodes, invalid, memo_index
from initializer.formats.pickles.values import (
    WRAPPER_KEYS,
    ArrayWrapper,
    Dtype,
    Import,
    Memo,
    Opaque,
    Stack,
    is_array_wrapper,
    raw_array,
    storage_of,
    tuple_item,
)
from initializer.formats.reading import ReadBudget, Unchecked

# Stands for a name that the pickle computes.
UNREADABLE = "?"
_VERSION_KEY = "_sklearn_version"
_MAX_IMPORTS = 2000
_MAX_STORAGES = 100_000
_MAX_TUPLE_ITEMS = 16
_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False}
_DTYPE = Import("numpy", "dtype")


@dataclass
class PickleScan:
    """What a walk has found. If the walk raised, this still describes the opcodes before the error."""

    protocol: int | None = None
    imports: set[Import] = field(default_factory=set)
    calls_something: bool = False
    # Whether joblib's raw arrays are padded. None if there is no such array.
    padded_arrays: bool | None = None
    scikit_learn: str | None = None
    # Bytes by key, for the storages that follow the pickles of a legacy PyTorch file.
    storages: dict[str, int] = field(default_factory=dict)


def walk(file: BinaryIO, scan: PickleScan, budget: ReadBudget, *, as_joblib: bool = True) -> None:
    """Read one pickle from the file's position, and record what it finds in `scan`.

    `as_joblib` skips raw arrays, as joblib's loader does and `pickle.load` does not.
    """
    _PickleMachine(file, scan, budget, as_joblib).run()


class _PickleMachine:
    """The pickle virtual machine. An opcode with no entry in _HANDLERS only moves opaque values."""

    def __init__(self, file: BinaryIO, scan: PickleScan, budget: ReadBudget, as_joblib: bool) -> None:
        self._file, self._scan, self._budget, self._as_joblib = file, scan, budget, as_joblib
        self._opcodes = Opcodes(file, budget)
        self._stack, self._memo = Stack(), Memo({*WRAPPER_KEYS, _VERSION_KEY, "storage"})
        # Each use of the wrapper's class must end in an array that we skipped.
        self._open_wrappers = 0

    def run(self) -> None:
        for opcode, argument in self._opcodes:
            if handler := _HANDLERS.get(opcode.name):
                handler(self, opcode, argument)
            elif opcode.name == "STOP":
                break
            else:
                self._operands(opcode)
                self._stack.push(_CONSTANTS.get(opcode.name, Opaque.ANYTHING))
        self._stack.pop(1)
        if self._open_wrappers:
            raise Unchecked("joblib's array wrapper is used in an unusual way")

    def _operands(self, opcode: OpcodeInfo, kept: int = 0) -> list[object]:
        """Pop the opcode's operands, except for the first `kept`, which it changes in place."""
        if markobject in opcode.stack_before:
            return self._stack.pop_to_mark()
        return self._stack.pop(len(opcode.stack_before) - kept)

    def _protocol(self, _: OpcodeInfo, argument: bytes) -> None:
        if self._scan.protocol is None:
            self._scan.protocol = argument[0]

    def _mark(self, *_: object) -> None:
        self._stack.mark()

    def _discard(self, opcode: OpcodeInfo, _: object) -> None:
        if opcode.name == "POP" and not self._stack.is_at_mark():
            self._stack.pop(1)
        else:
            self._stack.pop_to_mark()

    def _integer(self, opcode: OpcodeInfo, argument: bytes) -> None:
        signed = opcode.name in ("BININT", "LONG1")
        self._stack.push(
            int.from_bytes(argument, "little", signed=signed) if len(argument) <= 8 else Opaque.OBJECT
        )

    def _text(self, opcode: OpcodeInfo, argument: bytes) -> None:
        # Protocol 0 has escapes, and Python 2's strings have no set encoding. ASCII is the same in all.
        if len(argument) == MAX_ARGUMENT_BYTES or not argument.isascii() or b"\\" in argument:
            self._stack.push(Opaque.ANYTHING)
        else:
            self._stack.push((argument[1:-1] if opcode.name == "STRING" else argument).decode())

    def _tuple(self, opcode: OpcodeInfo, _: object) -> None:
        items = self._operands(opcode)
        self._stack.push(tuple(map(tuple_item, items)) if len(items) <= _MAX_TUPLE_ITEMS else Opaque.OBJECT)

    def _dict(self, *_: object) -> None:
        self._stack.push({})

    def _set_items(self, opcode: OpcodeInfo, _: object) -> None:
        items, target = self._operands(opcode, kept=1), self._stack.top()
        for key, value in zip(items[::2], items[1::2], strict=False):
            if key == _VERSION_KEY and isinstance(value, str):
                self._scan.scikit_learn = self._scan.scikit_learn or value
            if isinstance(target, dict):
                # Only a wrapper's state matters. The key ANYTHING marks a dictionary as something else.
                is_kept = key in WRAPPER_KEYS and not isinstance(value, dict)
                target[key if is_kept else Opaque.ANYTHING] = value if is_kept else None

    def _add_items(self, opcode: OpcodeInfo, _: object) -> None:
        self._operands(opcode, kept=1)
        self._stack.top()

    def _put(self, opcode: OpcodeInfo, argument: bytes) -> None:
        value = self._stack.top()
        self._memo.put(None if opcode.name == "MEMOIZE" else memo_index(opcode, argument), value)

    def _get(self, opcode: OpcodeInfo, argument: bytes) -> None:
        if opcode.name != "DUP" and self._memo.is_empty():
            raise invalid("it refers to a value that it never stored")
        value = self._stack.top() if opcode.name == "DUP" else self._memo.get(memo_index(opcode, argument))
        if isinstance(value, dict):
            # From here on it can be changed through an object that we do not follow.
            value[Opaque.ANYTHING] = None
        elif isinstance(value, ArrayWrapper):
            raise Unchecked("joblib's array wrapper is used in an unusual way")
        self._push(value)

    def _push(self, value: object) -> None:
        self._open_wrappers += self._as_joblib and is_array_wrapper(value)
        self._stack.push(value)

    def _global(self, opcode: OpcodeInfo, argument: bytes) -> None:
        try:
            # Not as final input, since a line that was cut may end within a character.
            module, name = (codecs.utf_8_decode(line)[0] for line in (argument, self._opcodes.second_line))
        except UnicodeDecodeError:
            raise invalid("it imports something that is not a name") from None
        self._import(module, name)
        if opcode.name == "INST":
            self._stack.pop_to_mark()
            self._scan.calls_something = True
            self._stack.push(Opaque.ANYTHING)

    def _stack_global(self, *_: object) -> None:
        names = self._stack.pop(2)
        if not all(isinstance(name, str) or name in (Opaque.ANYTHING, Opaque.FORGOTTEN) for name in names):
            raise invalid("it imports something that is not a name")
        module, name = (name if isinstance(name, str) else UNREADABLE for name in names)
        self._memo.keep(module, name)
        self._import(module, name)

    def _import(self, module: str, name: str) -> None:
        if module.split() != [module]:
            raise invalid("it imports something that is not a name")
        self._scan.imports.add(imported := Import(module, name))
        if len(self._scan.imports) > _MAX_IMPORTS:
            raise Unchecked("it imports too many names")
        self._push(imported)

    def _extension(self, *_: object) -> None:
        raise invalid("it uses an extension code, which no model library registers")

    def _call(self, opcode: OpcodeInfo, _: object) -> None:
        if not (operands := self._operands(opcode)):
            raise invalid("it calls nothing")
        function, arguments = operands[0], operands[-1]
        self._scan.calls_something |= bool(self._scan.imports)
        result: object = Opaque.ANYTHING
        is_class = isinstance(function, Import) and function.name not in ("str", "unicode")
        if opcode.name == "NEWOBJ" and is_class:
            result = ArrayWrapper() if self._as_joblib and is_array_wrapper(function) else Opaque.OBJECT
        elif function == _DTYPE:
            first = arguments[0] if isinstance(arguments, tuple) and arguments else None
            # Given a dtype, numpy.dtype returns that same object, which could then be changed unseen.
            if opcode.name != "REDUCE" or not isinstance(first, str | Import):
                raise Unchecked("a NumPy type is made in an unusual way")
            result = Dtype(arguments)
        elif self._open_wrappers and isinstance(arguments, tuple) and any(map(is_array_wrapper, arguments)):
            raise Unchecked("it holds joblib arrays in pickle protocol 0 or 1")
        self._stack.push(result)

    def _build(self, *_: object) -> None:
        (state,), target = self._stack.pop(1), self._stack.top()
        if isinstance(target, ArrayWrapper):
            self._skip_array(state)
        elif isinstance(target, Dtype) and target.state is None:
            target.state = state if isinstance(state, tuple) else Opaque.ANYTHING
        elif isinstance(target, Import | Dtype) or target is Opaque.FORGOTTEN:
            raise Unchecked("it changes a class, or an object that is already in use")

    def _skip_array(self, state: object) -> None:
        size, self._scan.padded_arrays = array = raw_array(state)
        self._opcodes.leave_frame()
        if size is None:
            walk(self._file, self._scan, self._budget, as_joblib=False)
        else:
            self._opcodes.skip(size + (self._opcodes.take(1)[0] if array.is_padded else 0))
        self._open_wrappers -= 1
        self._stack.pop(1)
        # The inner pickle may give any object, so nothing may be done to it.
        self._stack.push(Opaque.FORGOTTEN if size is None else Opaque.OBJECT)

    def _persistent_id(self, *_: object) -> None:
        (persistent_id,) = self._stack.pop(1)
        if len(self._scan.storages) < _MAX_STORAGES:
            self._scan.storages |= storage_of(persistent_id)
        self._stack.push(Opaque.ANYTHING)


_HANDLERS = {
    name: handler
    for handler, names in (
        (_PickleMachine._protocol, "PROTO"),
        (_PickleMachine._mark, "MARK"),
        (_PickleMachine._discard, "POP POP_MARK"),
        (_PickleMachine._integer, "BININT BININT1 BININT2 LONG1"),
        (
            _PickleMachine._text,
            "STRING BINSTRING SHORT_BINSTRING UNICODE SHORT_BINUNICODE BINUNICODE BINUNICODE8",
        ),
        (_PickleMachine._tuple, "EMPTY_TUPLE TUPLE TUPLE1 TUPLE2 TUPLE3"),
        (_PickleMachine._dict, "EMPTY_DICT"),
        (_PickleMachine._set_items, "SETITEM SETITEMS"),
        (_PickleMachine._add_items, "APPEND APPENDS ADDITEMS READONLY_BUFFER"),
        (_PickleMachine._put, "PUT BINPUT LONG_BINPUT MEMOIZE"),
        (_PickleMachine._get, "GET BINGET LONG_BINGET DUP"),
        (_PickleMachine._global, "GLOBAL INST"),
        (_PickleMachine._stack_global, "STACK_GLOBAL"),
        (_PickleMachine._extension, "EXT1 EXT2 EXT4"),
        (_PickleMachine._call, "REDUCE OBJ NEWOBJ NEWOBJ_EX"),
        (_PickleMachine._build, "BUILD"),
        (_PickleMachine._persistent_id, "BINPERSID"),
    )
    for name in names.split()
}
