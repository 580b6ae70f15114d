// The request's form, and one run of it from start to end.

const ALTERNATIVES = 5;
const form = byId("request");
const lists = { input: new TokenList(byId("input")), reply: new TokenList(byId("reply")) };
const turns = new Map(); // The messages of each item in the list of earlier turns.
let running = null; // The AbortController of the run in progress.
let lastTurn = null;

const isChat = () => form.elements.mode.value === "chat";
const apiKey = () => byId("key").value.trim();
const numberIn = (id) => (byId(id).value === "" ? null : byId(id).valueAsNumber);

function layOut() {
  form.classList.toggle("raw", !isChat());
  byId("prompt-name").textContent = isChat() ? "Message" : "Prompt";
  byId("constraint").hidden = !byId("kind").value;
  byId("constraint").required = !byId("constraint").hidden;
}

function loadExample() {
  const example = EXAMPLES[byId("example").value];
  form.elements.mode.value = example.mode;
  for (const id of ["prompt", "kind", "constraint"]) byId(id).value = example[id] ?? "";
  layOut();
}

function requestBody() {
  const [prompt, system, kind, text] = ["prompt", "system", "kind", "constraint"]
    .map((id) => byId(id).value);
  const messages = [
    ...(system ? [{ role: "system", content: system }] : []),
    ...[...turns.values()].flat(),
    { role: "user", content: prompt },
  ];
  const constraint = kind === "choice" ? text.split("\n").filter(Boolean) : text;
  return {
    ...(isChat() ? { messages } : { prompt }),
    model: byId("model").value || null,
    structured_outputs: kind ? { [kind]: constraint } : null,
    temperature: numberIn("temperature"),
    max_tokens: numberIn("max-tokens"),
    seed: numberIn("seed"),
    fast_forward: byId("fast-forward").checked,
    trace: ALTERNATIVES,
    stream: true,
  };
}

function showError(error) {
  const notice = byId("error");
  notice.hidden = !error;
  if (!error) return;
  if (error.status === 401) {
    notice.textContent = apiKey()
      ? "The server refused that API key. Enter another."
      : "This server needs an API key. Enter it above.";
    byId("key-form").hidden = false;
    byId("key").focus();
  } else {
    const unreached = error instanceof ApiError ? "" : "The request failed: ";
    notice.textContent = unreached + error.message;
  }
}

function showRunning(controller, status) {
  running = controller;
  byId("run-name").textContent = controller ? "Stop" : "Run";
  byId("run-keys").textContent = controller ? "Esc" : "Ctrl+Enter";
  byId("run").formNoValidate = Boolean(controller);
  byId("status").textContent = status;
}

function clearResult() {
  for (const list of Object.values(lists)) list.clear();
  byId("captures").replaceChildren();
  byId("keep").hidden = true;
  showCaptures([]);
  showError(null);
  inspect(null);
  return new Figures(byId("fast-forward").checked);
}

async function run() {
  const body = requestBody();
  const figures = clearResult();
  showRunning(new AbortController(), "Running…");
  let [content, status] = ["", "Failed"];
  try {
    const options = { method: "POST", body: JSON.stringify(body), signal: running.signal };
    const path = body.messages ? "v1/chat/completions" : "v1/completions";
    for await (const chunk of chunksOf(await call(path, apiKey(), options))) {
      const [{ trace = [], captures = [], delta, finish_reason: reason }] = chunk.choices;
      const isInput = ({ origin }) => origin === "input" || origin === "cached";
      lists.input.add(trace.filter(isInput));
      lists.reply.add(trace.filter((line) => !isInput(line)));
      figures.count(trace);
      showCaptures(captures);
      content += delta?.content ?? "";
      if (reason) status = reason === "length" ? "Cut short at the token limit" : "Finished";
      if (chunk.token_usage) figures.settle(chunk);
    }
    lastTurn = body.messages && [body.messages.at(-1), { role: "assistant", content }];
    byId("keep").hidden = !lastTurn;
  } catch (error) {
    if (running.signal.aborted) status = "Stopped";
    else showError(error);
  }
  showRunning(null, status);
}

function keepTurn() {
  const [question, answer] = lastTurn;
  const remove = make("button", "", "Remove");
  const item = make("li", "", make("span", "hint", question.content), remove, answer.content);
  remove.type = "button";
  remove.addEventListener("click", () => {
    turns.delete(item);
    item.remove();
    byId("prompt").focus();
  });
  turns.set(item, lastTurn);
  byId("history").append(item);
  byId("keep").hidden = true;
  form.elements.mode.value = "chat";
  layOut();
  byId("prompt").value = "";
  byId("prompt").focus();
}

async function loadModels() {
  try {
    const { data } = await (await call("v1/models", apiKey())).json();
    const chats = data.filter(({ task }) => !task); // Embedders and rerankers have one.
    const generating = chats.length ? chats : data.filter(({ generates }) => generates);
    byId("model").replaceChildren(...generating.map(({ id }) => new Option(id, id)));
    if (!generating.length) throw new Error("This server has no chat model. /docs lists its routes.");
    showError(null);
  } catch (error) {
    showError(error);
  }
}

form.addEventListener("change", layOut);
form.addEventListener("submit", (event) => {
  event.preventDefault();
  if (running) running.abort();
  else run();
});
byId("key-form").addEventListener("submit", (event) => {
  event.preventDefault();
  loadModels();
});
document.addEventListener("keydown", (event) => {
  if (event.key === "Escape") running?.abort();
  if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) {
    event.preventDefault();
    if (!running) form.requestSubmit();
  }
});
byId("keep").addEventListener("click", keepTurn);
byId("example").addEventListener("change", loadExample);
byId("example").append(...Object.keys(EXAMPLES).map((name) => new Option(name)));
loadExample();
clearResult();
loadModels();
