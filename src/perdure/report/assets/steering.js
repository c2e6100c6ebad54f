// Steering, pausing and resuming a run from the dashboard.

import { redraw } from "./address.js";
import { button, field } from "./controls.js";
import { attribute, box, section, text } from "./elements.js";
import { command, refresh } from "./server.js";

// Of the last command: its run, the words to show, and the state in which those stop being true.
let answer = null;
let isSending = false;

// Whether it was taken. While one is on its way, as after a double click, no other is sent.
async function send(run, name, values, worded, endsWith = null) {
  if (isSending) return false;
  isSending = true;
  answer = { id: run.id, words: "Sending…" };
  redraw();
  const { step, error } = await command(run, name, values);
  const late = "Recorded. The run will apply it before its next step.";
  await refresh(false);
  answer = { id: run.id, words: error ?? (step === null ? late : worded(step)), isRefused: Boolean(error), endsWith };
  isSending = false;
  redraw();
  return !error;
}

function steeringForm(run) {
  const inputs = run.controls.map(({ name, value, takes }) =>
    field(`form/${run.id}/${name}`, { title: takes, placeholder: value, autocomplete: "off", spellcheck: "false" }),
  );
  const labels = run.controls.map(({ name }, index) =>
    box(`form/label/${name}`, "label", "", text(`form/name/${name}`, "span", "", name), inputs[index]),
  );
  const submit = button("form/submit", "Steer", null, {
    type: "submit",
    class: "main",
    "aria-disabled": String(isSending),
  });
  const form = box("form", "form", "", labels, submit);
  const onsubmit = async (event) => {
    event.preventDefault();
    const typed = run.controls
      .map(({ name }, index) => [name, inputs[index].value.trim()])
      .filter(([, value]) => value);
    if (!typed.length) inputs[0].focus();
    else if (await send(run, "steer", Object.fromEntries(typed), (step) => `Changed from step ${step}.`)) form.reset();
  };
  return attribute(form, { onsubmit });
}

export function steeringSection(run) {
  if (answer && (answer.id !== run.id || answer.endsWith?.includes(run.state))) answer = null;
  const said =
    answer &&
    attribute(
      box("answer", "div", "", text("answer/words", "p", answer.isRefused ? "warnings" : "answer", answer.words)),
      { role: "status" },
    );
  if (["done", "diverged", "pruned"].includes(run.state)) return said;
  if (!sessionStorage.getItem("token")) {
    return text(
      "no-token",
      "p",
      "faint",
      "To steer, pause or resume this run, open the address that perdure ui printed, with its token.",
    );
  }
  const waits = (step) =>
    `The run will continue from step ${step} when a slot is free. Start perdure run if it is not running.`;
  const held = (step) =>
    run.state === "failed" ? "The run stays failed until you resume it." : `Paused at step ${step}.`;
  // The second click of a double click would land on the opposite command.
  const flip = (event) =>
    event.detail < 2 && (run.held ? send(run, "resume", {}, waits, ["running", "done"]) : send(run, "pause", {}, held));
  const hold = button("hold", run.held ? "Resume" : "Pause", flip, { "aria-disabled": String(isSending) });
  return section("control", "Control", hold, run.controls.length > 0 && steeringForm(run), said);
}
