// The conversation, and what changes it: sending, retrying, editing and starting again.

const SAVE_EVERY_MS = 1000; // While a reply streams.

let threads = { chat: [], raw: [] }; // The messages of each mode.
let running = null; // The `reply` being written, and its request's `controller`.

const thread = () => threads[readFields().mode];
const saveThreads = () => writeRecord("threads", threads, { replying: Boolean(running) });

function setThread(mode, messages) {
  threads[mode] = messages;
  following = true;
  saveThreads();
  updateMessages();
}

// Shows `history` with a new reply to it, in place of the current messages. If the server does not
// take the request, those come back and `onRefused` is called, so a failure loses nothing.
async function generate(history, { retry, onSent, onAccepted, onRefused, onStopped }) {
  if (running) return;
  const fields = readFields();
  const before = threads[fields.mode];
  let request;
  try {
    checkNumbers();
    request = buildRequest(history, fields);
  } catch (error) {
    showFailure(error);
    return;
  }
  const [reply, controller] = [emptyReply(request.body), new AbortController()];
  traces.set(reply, new Trace(fields.fast_forward));
  running = { reply, controller };
  replyingElsewhere = false;
  clearNotices();
  inspect(null, false);
  onSent?.();
  setThread(fields.mode, [...history, reply]);
  byId("status").textContent = "Replying";
  focusDraft();

  let response, failure;
  try {
    const options = { method: "POST", body: JSON.stringify(request.body), signal: controller.signal };
    response = await call(request.path, apiKey, options);
    onAccepted?.();
    await receive(response, reply, controller.signal);
  } catch (error) {
    failure = controller.signal.aborted ? null : error;
    reply.finish = failure ? "failed" : "stopped";
  }
  running = null;
  if (failure && !response) {
    threads[fields.mode] = before;
    onRefused?.();
  }
  if (controller.signal.reason === CHANGED_ELSEWHERE) {
    offerUndo("Another tab changed the chat, so this reply was stopped.", fields.mode, threads[fields.mode]);
    await restoreThreads();
  } else {
    if (reply.finish === "stopped" && threads[fields.mode].at(-1) === reply) onStopped?.();
    saveThreads();
  }
  updateMessages();
  byId("status").textContent = failure ? "Failed" : ENDINGS[reply.finish] ?? "Finished";
  if (failure) showFailure(failure, response ? retryReply : retry);
  if (failure?.code === "model_not_found") loadModels();
}

async function receive(response, reply, signal) {
  let savedAt = 0;
  for await (const chunk of chunksOf(response)) {
    signal.throwIfAborted(); // Chunks that had already arrived are still given.
    addChunk(reply, chunk);
    traces.get(reply).add(chunk);
    updateMessagesSoon();
    if (Date.now() - savedAt < SAVE_EVERY_MS) continue;
    savedAt = Date.now();
    saveThreads();
  }
}

const stop = () => running?.controller.abort();

function sendDraft() {
  const { draft: content, mode } = readFields();
  const images = mode === "chat" ? attached : [];
  if (!content.trim() && !images.length) return;
  generate([...thread(), { role: "user", content, images }], {
    retry: sendDraft,
    onSent() {
      setDraft("");
      if (images.length) setAttached([]);
    },
    onRefused() {
      // The user may have typed more while the request was on its way.
      setDraft([content, byId("draft").value].filter(Boolean).join("\n\n"));
      if (images.length) setAttached([...images, ...attached]);
    },
  });
}

function sendExample(example) {
  const settings = { ...EXAMPLE_DEFAULTS, ...example.settings };
  if (example.showsTokens) showPanel("tokens", true);
  const question = { role: "user", content: example.prompt, images: [], settings };
  generate([...thread(), question], { retry: () => sendExample(example) });
}

function sendEdit(message, keepsSettings) {
  const { edit: content, ...rest } = message;
  if (!keepsSettings) delete rest.settings;
  const [{ mode }, before] = [readFields(), thread()];
  const index = before.indexOf(message);
  if (index < 0 || !(content?.trim() || message.images.length)) return;
  generate([...before.slice(0, index), { ...rest, content: content ?? message.content }], {
    retry: () => sendEdit(message, keepsSettings),
    onAccepted() {
      message.edit = undefined;
      if (before.length > index + 2) offerUndo("The later turns were removed.", mode, before);
    },
  });
}

function sendResults() {
  if (thread().at(-1)?.finish === "tool_calls") generate(thread(), { retry: sendResults });
}

function retryReply() {
  const [{ mode }, before] = [readFields(), thread()];
  if (!before.length) return;
  generate(before.slice(0, -1), {
    retry: retryReply,
    onStopped: () => offerUndo("The earlier reply was replaced.", mode, before),
  });
}

function newChat() {
  const [{ mode }, before] = [readFields(), thread()];
  focusDraft();
  if (!before.length) return;
  stop();
  setThread(mode, []);
  offerUndo("The chat was cleared.", mode, before);
}

function offerUndo(text, mode, messages) {
  showNote(text, {
    Undo() {
      stop();
      setThread(mode, messages);
    },
  });
}
