// Controls for a workload's options. They edit its JSON, which is what is submitted.
import { choice, div, el, field, tick } from "./dom.js";

const isProduct = ({ op }) => op === "batch_matmul" || op === "gemv";
const isConvolution = ({ op }) => op === "conv2d";

const hasActOrder = (format) => format === "gptq" || format === "gptq_v2";
const hasZeros = (format) => hasActOrder(format) || format === "awq";
const roundedType = (format) => (format === "fp8" ? "fp8" : "int8"); // of the activations, if they are rounded

// `names` has the values of some fields, with the default first. `replace` takes the changed workload.
export function workloadOptions(workload, names, replace) {
  function set(name, value) {
    const changed = { ...workload, [name]: value };
    if (value === undefined) delete changed[name];
    if (Array.isArray(workload.constants)) changed.constants = carriedConstants(workload, changed);
    if (name === "mask" && !value) delete changed.mask_axes;
    replace(changed);
  }
  const menu = (name, values, value, change) => field(name, choice([...new Set([...values, `${value}`])], `${value}`, change));
  const optional = ([name, values]) => menu(name, values, workload[name] ?? values[0], (value) => set(name, value === values[0] ? undefined : value));
  const flag = (name) => tick(name, Boolean(workload[name]), (on) => set(name, on || undefined));
  const typed = (name, placeholder) => {
    const text = JSON.stringify(workload[name]) ?? "";
    const onChange = (event) => set(name, typedValue(event.target.value));
    // The key makes it follow the JSON, and leaves it alone while the user types.
    return field(name, el("input", { key: text, defaultValue: text, placeholder, size: 10, onChange }));
  };
  const { quant } = workload, rounds = (quant?.activations ?? "none") !== "none";
  function setFormat(format) {
    const act_order = (hasActOrder(format) && quant?.act_order) || undefined, activations = rounds ? roundedType(format) : undefined;
    set("quant", format === "none" ? undefined : { group_size: 128, ...quant, format, act_order, activations });
  }
  const menus = { activation: names.activation, residual: names.residual, out_dtype: ["as dtype", "float32"] };
  const dtype = menu("dtype", names.dtype, workload.dtype ?? "", (value) => set("dtype", value));
  if (workload.op === "attention") {
    return div("row fields", dtype, optional(["mask", names.mask]), typed("window", "none"), flag("causal"), flag("lengths"));
  }
  return div("row fields", dtype,
    typed("alpha", "1"), Object.entries(menus).map(optional),
    isProduct(workload) && menu("quant", ["none", ...names.format], quant?.format ?? "none", setFormat),
    isConvolution(workload) && [typed("groups", "1"), typed("padding", "[t, l, b, r]")],
    flag("bias"), isProduct(workload) && flag("gated"),
    quant && tick(`${roundedType(quant.format)} activations`, rounds, (on) => set("quant", { ...quant, activations: on ? roundedType(quant.format) : undefined })),
    hasActOrder(quant?.format) && tick("act_order", Boolean(quant.act_order), (on) => set("quant", { ...quant, act_order: on || undefined })));
}

// The inputs that hold a product's weights.
function weightsOf({ quant }) {
  if (!quant) return ["b"];
  return ["qweight", "scales", hasZeros(quant.format) && "qzeros", quant.act_order && "g_idx"].filter(Boolean);
}

const optionalInputs = (workload) =>
  [...weightsOf(workload), workload.bias && "bias", (workload.residual ?? "none") !== "none" && "residual",
    (workload.mask ?? "none") !== "none" && "mask", workload.lengths && "lengths"].filter(Boolean);

// A list of constants loses the inputs that a change removes. Constant weights stay so in their new format.
function carriedConstants(before, after) {
  const removed = optionalInputs(before).filter((name) => !optionalInputs(after).includes(name));
  const hadWeights = before.constants.includes(weightsOf(before)[0]);
  const added = hadWeights ? weightsOf(after).filter((name) => !weightsOf(before).includes(name)) : [];
  return [...before.constants.filter((name) => !removed.includes(name)), ...added];
}

// A number or a list of them. Anything else stays text, for the service to refuse by name.
function typedValue(text) {
  const numbers = text.split(/[\s,[\]]+/).filter(Boolean).map(Number);
  if (!numbers.every(Number.isFinite)) return text;
  return numbers.length > 1 ? numbers : numbers[0];
}
