// Controls for a workload's options. They edit its JSON, which is what is submitted.
import { choice, div, el, field, tick } from "./dom.js";

const isProduct = ({ op }) => op === "batch_matmul" || op === "gemv";
const isConvolution = ({ op }) => op === "conv2d";

// The first of a menu's values is the default, which the JSON leaves out.
const MENUS = {
  activation: ["none", "relu", "relu6", "silu", "gelu", "gelu_erf", "hardswish"],
  residual: ["none", "before_activation", "after_activation"],
  out_dtype: ["as dtype", "float32"],
};
const DTYPES = ["float32", "float16", "bfloat16"];
const FORMATS = ["none", "mlc", "gptq", "gptq_v2", "awq"];
const hasActOrder = (format) => format === "gptq" || format === "gptq_v2";

// `replace` takes the changed workload.
export function workloadOptions(workload, replace) {
  function set(name, value) {
    const changed = { ...workload, [name]: value };
    if (value === undefined) delete changed[name];
    // Such an option adds or removes inputs, so a list of constants may no longer fit.
    const inputsChanged = name === "quant" || (name === "bias" && !value);
    if (inputsChanged) delete changed.constants;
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
  const { quant } = workload;
  const setFormat = (format) => set("quant", format === "none" ? undefined : { format, group_size: quant?.group_size ?? 128 });
  return div("row fields",
    menu("dtype", DTYPES, workload.dtype ?? "", (value) => set("dtype", value)),
    typed("alpha", "1"), Object.entries(MENUS).map(optional),
    isProduct(workload) && menu("quant", FORMATS, quant?.format ?? "none", setFormat),
    isConvolution(workload) && [typed("groups", "1"), typed("padding", "[t, l, b, r]")],
    flag("bias"), isProduct(workload) && flag("gated"),
    hasActOrder(quant?.format) && tick("act_order", Boolean(quant.act_order), (on) => set("quant", { ...quant, act_order: on || undefined })));
}

// A number or a list of them. Anything else stays text, for the service to refuse by name.
function typedValue(text) {
  const numbers = text.split(/[\s,[\]]+/).filter(Boolean).map(Number);
  if (!numbers.every(Number.isFinite)) return text;
  return numbers.length > 1 ? numbers : numbers[0];
}
