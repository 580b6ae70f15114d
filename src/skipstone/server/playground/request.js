// From the messages and the settings to a request, and from its chunks to a reply.
//
// A user's message has `content` and `images` (each a `name` and a data `url`), and perhaps an
// example's `settings`. A reply has `content`, `reasoning` and `calls`; a call holds the `result`
// that the user typed for it. Both are plain data, and are stored as they are.

const ALTERNATIVES = 5;
const RAW_MAX_TOKENS = 256; // The route's own default is 16, and a base model may never stop.

function buildRequest(history, fields) {
  const question = history.findLast(({ role }) => role === "user");
  const settings = { ...fields, ...question.settings };
  const number = (name) => (settings[name] === "" ? null : Number(settings[name]));
  const body = {
    model: settings.model || null,
    structured_outputs: constraintOf(settings),
    temperature: number("temperature"),
    max_tokens: number("max_tokens"),
    seed: number("seed"),
    fast_forward: settings.fast_forward,
    trace: ALTERNATIVES,
    stream: true,
  };
  if (settings.mode === "raw") {
    body.max_tokens ??= RAW_MAX_TOKENS;
    return { path: "v1/completions", body: { ...body, prompt: question.content } };
  }
  const system = settings.system.trim() ? [{ role: "system", content: settings.system }] : [];
  body.messages = [...system, ...history.flatMap(chatMessages)];
  body.tools = toolsOf(settings.tools);
  body.enable_thinking = settings.thinking ? settings.thinking === "on" : null;
  return { path: "v1/chat/completions", body };
}

function constraintOf({ kind, constraint }) {
  if (!kind) return null;
  if (!constraint) {
    throw new ApiError("Write the constraint here, or choose None.", { param: "structured_outputs" });
  }
  return { [kind]: kind === "choice" ? constraint.split("\n").filter(Boolean) : constraint };
}

// One tool or a list of them, each as OpenAI has it or as the bare function.
function toolsOf(text) {
  if (!text.trim()) return null;
  try {
    const wrapped = (tool) => (tool?.function || tool?.custom ? tool : { type: "function", function: tool });
    return [JSON.parse(text)].flat().map(wrapped);
  } catch (error) {
    throw new ApiError(`The tools are not valid JSON: ${error.message}`, { param: "tools" });
  }
}

function chatMessages(message) {
  const { role, content } = message;
  if (role === "user") {
    const parts = message.images.map(({ url }) => ({ type: "image_url", image_url: { url } }));
    return [{ role, content: parts.length ? [...parts, { type: "text", text: content }] : content }];
  }
  const reply = { role, content, reasoning_content: message.reasoning || undefined };
  // A call that was cut short has no valid arguments.
  if (message.finish !== "tool_calls") return content ? [reply] : [];
  reply.tool_calls = message.calls.map(({ id, name, input }) =>
    ({ id, type: "function", function: { name, arguments: input } }));
  const results = message.calls.map(({ id, result }) =>
    ({ role: "tool", tool_call_id: id, content: result }));
  return [reply, ...results];
}

function emptyReply(body) {
  const [kind] = Object.keys(body.structured_outputs ?? {});
  return {
    role: "assistant",
    content: "",
    reasoning: "",
    calls: [],
    warnings: [],
    model: body.model,
    // Only a chat's free text is Markdown.
    format: kind === "json" ? "json" : kind || !body.messages ? "plain" : "markdown",
    finish: null, // The server's `finish_reason`, or "stopped" or "failed".
  };
}

function addChunk(reply, chunk) {
  const [{ text, delta = {}, finish_reason: finish }] = chunk.choices;
  reply.content += text ?? delta.content ?? "";
  reply.reasoning += delta.reasoning ?? "";
  for (const { index, id, function: part, custom } of delta.tool_calls ?? []) {
    reply.calls[index] ??= { id, name: (part ?? custom).name, input: "", result: "" };
    // The model sees a custom tool as a function of one string, `input`.
    reply.calls[index].input += custom ? JSON.stringify({ input: custom.input }) : part.arguments ?? "";
  }
  reply.finish = finish ?? reply.finish;
  // A warning may end with its place in the request's JSON, which the reader never sees.
  reply.warnings = chunk.warnings?.map((text) => text.replace(/ See `messages\[.*/, "")) ?? reply.warnings;
  if (chunk.usage) {
    reply.tokens = chunk.usage.completion_tokens;
    reply.rate = chunk.token_usage.forward_passes > 1 ? chunk.mtplx_stats.decode_tok_s : null;
  }
}
