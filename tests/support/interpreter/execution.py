"""Runs all the invocations of a dispatch in lockstep, with a mask for those that take each branch."""

import numpy as np

from tests.support.interpreter import operations
from tests.support.interpreter.memory import LANES, Buffer, Pointer, Registers, Shared
from tests.support.interpreter.module import BINDING, BUILT_IN

WORKGROUP, PRIVATE, INPUT = 4, 6, 1
ATOMICS = {234: np.add, 239: np.maximum, 240: np.bitwise_and, 241: np.bitwise_or}
BRANCH, CONDITIONAL_BRANCH, SWITCH, RETURN, RETURN_VALUE, PHI = 249, 250, 251, 253, 254, 245


class Execution:
    """`buffers` has the words of each binding."""

    def __init__(self, module, buffers, grid, threads):
        self.module, self.types, self.values = module, module.types, dict(module.values)
        groups = int(np.prod(grid))
        self.mask = np.ones(groups * threads, bool)
        self.index, self.threads, self.shared = np.arange(self.mask.size), threads, []
        self.type_of = {}
        for opcode, operands in module.expressions:
            self._execute(opcode, operands)
        group, thread = np.divmod(self.index, threads)
        built_ins = {
            24: [[size] for size in grid],
            26: np.unravel_index(group, grid[::-1])[::-1],
            27: [thread, [0], [0]],
            40: [thread // LANES],
            41: [thread % LANES],
        }
        for pointer_type, name, storage, *_ in module.variables:
            own = self.types[pointer_type].element
            if storage == WORKGROUP:
                memory = Shared(module.names[name], len(own.dtypes), groups, threads)
                self.shared.append(memory)
            elif storage in (PRIVATE, INPUT):
                memory = Registers(module.names[name], own.dtypes, self.mask)
                if storage == INPUT:
                    memory.scalars = [np.array(x, np.uint32) for x in built_ins[module.decorations[name, BUILT_IN]]]
            else:
                binding = module.decorations[name, BINDING]
                memory = Buffer(buffers[binding], f"binding {binding}")
            self.values[name] = Pointer(memory, 0, own)

    def run(self):
        with np.errstate(all="ignore"):
            self._call(self.module.entry, [])

    def _call(self, name, arguments):
        """Always run the first block at which any invocation waits, so that branches meet again."""
        function, values, everyone = self.module.functions[name], self.values, self.mask
        values.update(zip(function.parameters, arguments, strict=True))
        labels, result = list(function.blocks), None
        waiting, masks = {labels[0]: [(None, everyone)]}, {}
        while waiting:
            label = next(iter(waiting)) if len(waiting) == 1 else min(waiting, key=labels.index)
            arrivals = waiting.pop(label)
            mask = arrivals[0][1]
            if len(arrivals) > 1:
                mask = np.logical_or.reduce([own for _, own in arrivals])
                masks = masks or {everyone.tobytes(): everyone}
                mask = masks.get(mask.tobytes(), mask)
            self.mask = mask
            *body, (last, operands) = function.blocks[label]
            for opcode, own in body:
                if opcode == PHI:
                    values[own[1]] = self._phi(dict(zip(own[3::2], own[2::2], strict=True)), arrivals)
                else:
                    self._execute(opcode, own)
            if last == RETURN_VALUE:
                value = values[operands[0]]
                result = (
                    value if result is None else [np.where(mask, *pair) for pair in zip(value, result, strict=True)]
                )
            for target, own in self._targets(last, operands):
                waiting.setdefault(target, []).append((label, own))
        self.mask = everyone
        return result

    def _phi(self, sources, arrivals):
        value = self.values[sources[arrivals[0][0]]]
        for label, mask in arrivals[1:]:
            value = [np.where(mask, *pair) for pair in zip(self.values[sources[label]], value, strict=True)]
        return value

    def _targets(self, opcode, operands):
        if opcode == BRANCH:
            return [(operands[0], self.mask)]
        if opcode not in (CONDITIONAL_BRANCH, SWITCH):
            assert opcode in (RETURN, RETURN_VALUE), "an unreachable block was reached"
            return []
        if opcode == SWITCH:
            default, cases = operands[1], dict(zip(operands[2::2], operands[3::2], strict=True))
        else:
            default, cases = operands[1], {0: operands[2]}
        chooser = self._uniform(self.values[operands[0]][0])
        if isinstance(chooser, int):
            return [(cases.get(chooser, default), self.mask)]
        taken = np.unique(chooser[self.mask]).tolist()
        return [(cases.get(each, default), self.mask & (chooser == each)) for each in taken]

    def _uniform(self, scalar):
        """Return an int if the invocations of the mask agree."""
        if scalar.size == 1:
            return int(scalar[0])
        own = scalar[self.mask]
        return int(own[0]) if (own == own[0]).all() else scalar.astype(np.int64)

    def _execute(self, opcode, operands):
        values = self.values
        if opcode == 62:
            memory, offset, _ = values[operands[0]]
            memory.store(offset, values[operands[1]], self.mask)
        elif opcode == 59:
            own = self.types[operands[0]].element
            values[operands[1]] = Pointer(Registers(self.module.names.get(operands[1]), own.dtypes, self.mask), 0, own)
        elif opcode == 224:
            self._barrier()
        elif opcode == 4458:
            self._store_fragment(*(values[name] for name in operands[:4]))
        else:
            self.type_of[operands[1]] = result = self.types[operands[0]]
            values[operands[1]] = self._value(opcode, result, operands[2:])

    def _value(self, opcode, result, operands):
        values = self.values
        match opcode:
            case 61:
                memory, offset, _ = values[operands[0]]
                return memory.load(offset, result.dtypes, self.mask)
            case 65:
                memory, offset, own = values[operands[0]]
                return Pointer(memory, *self._within(own, offset, [self._uniform(values[x][0]) for x in operands[1:]]))
            case 57:
                return self._call(operands[0], [values[name] for name in operands[1:]])
            case 12:
                return operations.EXTENDED[operands[1]](result, *[values[name] for name in operands[2:]])
            case 79:
                both = values[operands[0]] + values[operands[1]]
                return [both[index] for index in operands[2:]]
            case 81:
                own = self.type_of.get(operands[0])
                start = self._within(own, 0, operands[1:])[0] if own else operands[1] * len(result.dtypes)
                return values[operands[0]][start : start + len(result.dtypes)]
            case 346:
                partners = self.index ^ np.where(self.mask, values[operands[2]][0], 0)
                assert self.mask[partners][self.mask].all(), "a shuffle reads a lane that is not active"
                return [x if x.size == 1 else x[partners] for x in values[operands[1]]]
            case 4457:
                return self._load_fragment(result, *(values[name] for name in operands[:3]))
            case 4459:
                self._require_whole(LANES, "a cooperative matrix")
                return operations.multiply_add(*(values[name] for name in operands[:3]), self.mask.size)
        if opcode in ATOMICS:
            memory, offset, _ = values[operands[0]]
            return memory.update(ATOMICS[opcode], offset, values[operands[3]][0], self.mask)
        return operations.OPERATIONS[opcode](result, *[values[name] for name in operands])

    @staticmethod
    def _within(own, offset, indices):
        for index in indices:
            if own.members:
                offset, own = offset + own.offsets[index], own.members[index]
            else:
                offset, own = offset + index * own.stride, own.element
        return offset, own

    def _require_whole(self, size, what):
        parts = self.mask.reshape(-1, size)
        assert (parts.all(1) == parts.any(1)).all(), f"only some invocations reach {what}"

    def _barrier(self):
        self._require_whole(self.threads, "a barrier")
        for memory in self.shared:
            memory.barrier(self.mask)

    def _fragment_bytes(self, fragment, pointer, layout, stride):
        """Return the address of each of a lane's elements."""
        self._require_whole(LANES, "a cooperative matrix")
        lanes, step = self.index % LANES, 4 * len(pointer.type.dtypes) * stride[0].astype(np.int64)
        lines, positions = operations.LINES[lanes].T, operations.POSITIONS[lanes].T
        major, minor = (lines, positions) if (fragment.use == 1) == bool(layout[0][0]) else (positions, lines)
        assert not np.any(((4 * pointer.offset | step) % 16 != 0) & self.mask), "a cooperative matrix is not aligned"
        return 4 * pointer.offset + major * step + minor * fragment.dtypes[0].itemsize

    def _load_fragment(self, result, pointer, layout, stride):
        dtype, value = result.dtypes[0], []
        for at in self._fragment_bytes(result, pointer, layout, stride):
            (word,) = pointer.memory.load(at // 4, [np.dtype(np.uint32)], self.mask)
            value.append((word >> at % 4 * 8).astype(f"u{dtype.itemsize}").view(dtype))
        return value

    def _store_fragment(self, pointer, value, layout, stride):
        accumulator = next(own for own in self.types.values() if own.use == 2)
        for at, scalar in zip(self._fragment_bytes(accumulator, pointer, layout, stride), value, strict=True):
            pointer.memory.store(at // 4, [scalar], self.mask)
