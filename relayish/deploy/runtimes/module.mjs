// A model built by relayish, for browsers and Node:
//
//     const model = await load();
//     const [y, state] = model.run(x, state);
//
// A tensor is { data, shape }. An input may also be a number, or a bare array that its type gives a
// shape. A tuple is an array, a record is an object, and a data value is { $: "Case", ...fields }.

const ARRAYS = {
  float32: Float32Array, float64: Float64Array, int32: Int32Array, int64: BigInt64Array,
  bool: Uint8Array, int8: Int8Array, uint8: Uint8Array, int16: Int16Array, uint16: Uint16Array,
  float16: Uint16Array, bfloat16: Uint16Array,
};
const PORT = 24, ITEMS = -1, FIRST_CASE = -2;
const product = (sizes) => sizes.reduce((a, b) => a * b, 1);
const portsIn = (fields) => fields.reduce((total, [, type]) => total + type.ports, 0);
const isTensor = (value) => ArrayBuffer.isView(value) || value?.shape !== undefined;

function refuse(name, wanted) {
  throw new Error(`input \`${name}\` needs ${wanted}`);
}

function typed(data, { dtype }, name) {
  const Kind = ARRAYS[dtype];
  if (data instanceof Kind) return data;
  const isList = Array.isArray(data) || ArrayBuffer.isView(data);
  const isNumber = (x) => ["number", "bigint", "boolean"].includes(typeof x);
  if (!isList || dtype.endsWith("float16") || !Array.prototype.every.call(data, isNumber)) {
    refuse(name, `a ${Kind.name}`);
  }
  if (dtype.startsWith("float")) return Kind.from(data, Number);
  if (!Array.prototype.every.call(data, (x) => Number.isInteger(Number(x)))) refuse(name, "integers");
  const made = Kind.from(data, dtype === "int64" ? BigInt : Number);
  if (made.some((x, at) => x != data[at])) refuse(name, `integers that fit in ${dtype}`);
  return made;
}

// Its rank and its sizes are for the model to check.
function tensorOf(value, type, name, declared = type.shape) {
  if (typeof value !== "object") return { data: typed([value], type, name), shape: [] };
  const data = typed(value?.shape ? value.data : value, type, name);
  let shape = value.shape && Array.from(value.shape, Number);
  if (!shape) {
    const known = declared.filter((size) => size !== null);
    if (declared.length - known.length > 1) refuse(name, "a shape: { data, shape }");
    shape = declared.map((size) => size ?? data.length / product(known));
  }
  if (product(shape) !== data.length || !shape.every(Number.isSafeInteger)) {
    refuse(name, `data that fills [${value.shape ?? declared.map((size) => size ?? "?")}], not ${data.length} numbers`);
  }
  return { data, shape };
}

function caseOf(value, type, name) {
  const cases = MODEL.data[type.number];
  const tag = type.flat ? 0 : cases.findIndex((one) => one.name === value?.$);
  if (tag < 0) refuse(name, `one of ${cases.map((one) => one.name).join(", ")}`);
  return [tag, cases[tag].fields];
}

const fieldsOf = (type) => type.fields ?? (type.flat ? MODEL.data[type.number][0].fields : null);

function* leaves(value, type, name) {
  const fields = fieldsOf(type);
  if (!fields) return yield [value, type, name];
  const fits = type.kind !== "tuple" || value?.length === fields.length;
  if (!fits || fields.some(([key]) => value?.[key] === undefined)) {
    refuse(name, `the fields ${fields.map(([key]) => key).join(", ")}`);
  }
  for (const [key, field] of fields) yield* leaves(value[key], field, `${name}.${key}`);
}

const tensorTypes = (type) => fieldsOf(type)?.flatMap(([, field]) => tensorTypes(field)) ?? [type];

function stacked(rows, type, name) {
  const shape = rows[0]?.shape ?? type.shape.map((size) => size ?? 0);
  if (rows.some((row) => `${row.shape}` !== `${shape}`)) refuse(name, "items of one shape");
  const data = new ARRAYS[type.dtype](rows.length * product(shape));
  rows.forEach((row, at) => data.set(row.data, at * row.data.length));
  return { data, shape: [rows.length, ...shape] };
}

// Where each ry_tensor, shape and array is to lie, from the start of one block.
function layOut(args) {
  const ports = [], above = new Set();
  let used = 0;
  const place = (bytes) => (used += Math.ceil(bytes / 16) * 16) - Math.ceil(bytes / 16) * 16;
  const pending = [[place(PORT * portsIn(MODEL.inputs)), MODEL.inputs, args, null]];
  const tensor = (at, { data, shape }) =>
    ports.push([at, place(data.byteLength), shape.length, place(8 * shape.length), shape, data]);
  const nested = (at, rank, shape, fields, values, owner) => {
    const first = place(PORT * portsIn(fields));
    ports.push([at, first, rank, place(8), shape]);
    pending.push([first, fields, values, owner]);
  };
  const put = (at, value, type, name) => {
    if (type.kind === "tensor") return tensor(at, tensorOf(value, type, name));
    if (type.kind === "data") {
      const [tag, fields] = caseOf(value, type, name);
      return nested(at, FIRST_CASE - tag, [], fields, fields.map(([key]) => value[key]), value);
    }
    const { item } = type;
    if (item.kind === "tensor" && isTensor(value)) {
      return tensor(at, tensorOf(value, item, name, [null, ...item.shape]));
    }
    if (!Array.isArray(value)) refuse(name, "an array of items");
    if (item.kind === "tensor" || !type.stacks) {
      return nested(at, ITEMS, [value.length], value.map(() => [name, item]), value, value);
    }
    const rows = value.map((one) => Array.from(leaves(one, item, name), (leaf) => tensorOf(...leaf)));
    tensorTypes(item).forEach((part, column) =>
      tensor(at + PORT * column, stacked(rows.map((row) => row[column]), part, name)));
  };
  while (pending.length) {
    let [at, fields, values, owner] = pending.pop();
    if (!fields) {
      above.delete(owner);
      continue;
    }
    if (above.has(owner)) throw new Error("an input contains itself");
    above.add(owner);
    pending.push([0, null, null, owner]);
    fields.forEach(([name, type], number) => {
      for (const leaf of leaves(values[number], type, name)) {
        put(at, ...leaf);
        at += PORT * leaf[1].ports;
      }
    });
  }
  return { ports, outputs: place(PORT * MODEL.result.ports), bytes: used };
}

// Data values and lists are made empty and filled later, so any depth will do.
function resultAt(buffer, outputs) {
  const view = new DataView(buffer), pending = [];
  const word = (at) => Number(view.getBigInt64(at, true));
  const from = (at) => () => (at += PORT) - PORT;
  const copied = (at, type) => {
    const shape = Array.from({ length: word(at + 8) }, (_, axis) => word(word(at + 16) + 8 * axis));
    return { data: new ARRAYS[type.dtype](buffer, word(at), product(shape)).slice(), shape };
  };
  const value = (type, next, tensor = copied) => {
    if (type.kind === "tensor") return tensor(next(), type);
    if (fieldsOf(type)) {
      const parts = fieldsOf(type).map(([key, field]) => [key, value(field, next, tensor)]);
      if (type.flat) parts.unshift(["$", MODEL.data[type.number][0].name]);
      return type.kind === "tuple" ? parts.map(([, part]) => part) : Object.fromEntries(parts);
    }
    const ports = Array.from({ length: type.ports }, next), [at] = ports, rank = word(at + 8);
    if (type.kind === "data") {
      const { name, fields } = MODEL.data[type.number][FIRST_CASE - rank];
      return pending[pending.push([{ $: name }, fields, from(word(at))]) - 1][0];
    }
    if (rank === ITEMS) {
      const fields = Array.from({ length: word(word(at + 16)) }, (_, key) => [key, type.item]);
      return pending[pending.push([[], fields, from(word(at))]) - 1][0];
    }
    const columns = tensorTypes(type.item).map((part, column) => copied(ports[column], part));
    if (type.item.kind === "tensor") return columns[0];
    return Array.from({ length: columns[0].shape[0] }, (_, row) => {
      const each = columns.values();
      return value(type.item, () => each.next().value, ({ data, shape: [, ...shape] }) =>
        ({ data: data.subarray(row * product(shape), (row + 1) * product(shape)), shape }));
    });
  };
  const result = value(MODEL.result, from(outputs));
  while (pending.length) {
    const [into, fields, next] = pending.pop();
    for (const [key, field] of fields) into[key] = value(field, next);
  }
  return result;
}

function initialState() {
  const [name, parts] = MODEL.state, each = parts.values();
  const value = (type) => {
    if (type.kind === "tuple") return type.fields.map(([, field]) => value(field));
    if (type.fields) return Object.fromEntries(type.fields.map(([key, field]) => [key, value(field)]));
    const [shape, text] = each.next().value;
    const bytes = Uint8Array.from(text.match(/../g) ?? [], (pair) => parseInt(pair, 16));
    return { data: new ARRAYS[type.dtype](bytes.buffer), shape };
  };
  return name ? value(new Map(MODEL.inputs).get(name)) : null;
}

async function contents(source) {
  if (source instanceof URL && source.protocol === "file:" && globalThis.process?.versions?.node) {
    return (await import(/* webpackIgnore: true */ /* @vite-ignore */ "node:fs/promises")).readFile(source);
  }
  if (!(source instanceof URL) && typeof source !== "string") return source;
  const response = await fetch(source);
  if (!response.ok) throw new Error(`cannot fetch ${source}: ${response.status}`);
  return response.arrayBuffer();
}

// `source` is the .wasm file's URL, its bytes, or a WebAssembly.Module.
export async function load(source = WASM) {
  const made = await WebAssembly.instantiate(await contents(source), {});
  const { exports } = made.instance ?? made, { memory, malloc, free } = exports;
  const [create, run, error] = ["create", "run", "error"].map((own) => exports[`${MODEL.name}_${own}`]);
  const failure = (model) => {
    const at = error(model) >>> 0, text = new Uint8Array(memory.buffer, at);
    return new Error(new TextDecoder().decode(text.slice(0, text.indexOf(0))));
  };
  exports._initialize();
  const model = create();
  if (!model) throw failure(0);
  let block = 0, room = 0;
  return {
    inputs: MODEL.inputs.map(([name]) => name),
    initialState,
    run(...args) {
      if (args.length !== MODEL.inputs.length) {
        throw new Error(`run takes (${MODEL.inputs.map(([name]) => name).join(", ")}), not ${args.length} values`);
      }
      const { ports, outputs, bytes } = layOut(args);
      if (bytes >= room) {
        free(block);
        block = bytes < 2 ** 31 ? malloc(bytes + (bytes >> 1) + 16) >>> 0 : 0;
        room = block && bytes + (bytes >> 1) + 16;
        if (!block) throw new Error("there is not enough memory for these inputs");
      }
      const { buffer } = memory, view = new DataView(buffer);
      const put = (at, number) => view.setBigInt64(block + at, BigInt(number), true);
      for (const [at, data, rank, shapeAt, shape, array] of ports) {
        [block + data, rank, block + shapeAt].forEach((word, slot) => put(at + 8 * slot, word));
        shape.forEach((size, axis) => put(shapeAt + 8 * axis, size));
        if (array) new Uint8Array(buffer).set(new Uint8Array(array.buffer, array.byteOffset, array.byteLength), block + data);
      }
      if (run(model, block, block + outputs)) throw failure(model);
      return resultAt(memory.buffer, block + outputs);
    },
  };
}

export default load;
