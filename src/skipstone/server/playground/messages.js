// The messages on the page, and the scrolling that keeps the newest in view.

const ENDINGS = {
  length: "Cut short at the token limit",
  stopped: "Stopped",
  failed: "Interrupted",
};

const views = new WeakMap(); // By message.
const traces = new WeakMap(); // By reply. They are large, so they are not stored.

class QuestionView {
  element = make("article", "message user");
  #message;
  #edit = button("quiet edit", "Edit", () => this.#setEdit(this.#message.content));
  #shown;
  #editor = null;

  constructor(message) {
    this.#message = message;
    const { content, images, settings: { kind, constraint, tools } = {} } = message;
    const bubble = make("div", "bubble", ...images.map(thumbnail), plainText(content));
    if (kind) bubble.append(fold("", constraintName(kind), codeBlock(constraint)));
    if (tools) bubble.append(fold("", "Tools", codeBlock(tools, "json")));
    this.#shown = [bubble, make("div", "actions", copyButton(() => content), this.#edit)];
    this.element.append(...this.#shown);
    this.element.ariaLabel = "You";
  }

  update() {
    this.#edit.disabled = Boolean(running);
    // The text being edited is the message's `edit`, so it is stored with the chat.
    const editing = this.#message.edit !== undefined;
    if (editing === Boolean(this.#editor)) return;
    this.#editor = editing ? this.#makeEditor() : null;
    this.element.replaceChildren(...(editing ? [this.#editor] : this.#shown));
  }

  #setEdit(text) {
    this.#message.edit = text;
    this.update();
    saveThreads();
    (this.#editor?.elements[0] ?? this.#edit).focus();
  }

  #makeEditor() {
    const text = Object.assign(make("textarea"), { value: this.#message.edit, rows: 4 });
    text.ariaLabel = "Edit the message";
    text.addEventListener("input", () => {
      this.#message.edit = text.value;
      saveThreads();
    });
    submitOnEnter(text);
    const cancel = button("cancel", "Cancel", () => this.#setEdit(undefined));
    const buttons = make("div", "actions", cancel, make("button", "primary", "Send"));
    const { kind, tools } = this.#message.settings ?? {};
    const keep = Object.assign(make("input"), { type: "checkbox", checked: Boolean(kind || tools) });
    const option = make("label", "", keep, ` Keep the example's ${kind ? "constraint" : "tools"}`);
    const form = make("form", "editor", text, keep.checked ? option : "", buttons);
    form.addEventListener("submit", (event) => {
      event.preventDefault();
      sendEdit(this.#message, keep.checked);
    });
    return form;
  }
}

class ReplyView {
  #reply;
  #thoughts = make("div", "markdown");
  #reasoning = fold("reasoning", "", this.#thoughts);
  #body = make("div", "markdown body");
  #calls = make("form", "calls");
  #sendResults = make("button", "primary", "Send results");
  #warnings = make("p", "warnings");
  #retry = button("quiet retry", "Retry", retryReply);
  #facts = make("span", "facts");
  #actions;
  #traceView;
  #rendered = new Map(); // By element, the text that it shows.

  constructor(reply) {
    this.#reply = reply;
    this.#traceView = traces.has(reply) ? new TraceView(traces.get(reply)) : null;
    const copied = () => reply.content || reply.calls.map(({ input }) => input).join("\n");
    this.#actions = make("div", "actions", copyButton(copied), this.#retry, this.#facts);
    this.#calls.append(this.#sendResults);
    this.#calls.addEventListener("submit", (event) => {
      event.preventDefault();
      sendResults();
    });
    const parts = [this.#traceView?.element ?? "", this.#reasoning, this.#body, this.#calls];
    this.element = make("article", "message assistant", ...parts, this.#warnings, this.#actions);
    this.element.ariaLabel = "Reply";
  }

  update(isLast) {
    const { content, reasoning, format, warnings } = this.#reply;
    const streaming = running?.reply === this.#reply;
    const asTokens = isOpen("tokens") && this.#traceView !== null;
    this.element.ariaBusy = `${streaming}`;
    if (this.#traceView) this.#traceView.element.hidden = !asTokens;
    if (asTokens) this.#traceView.update();
    this.#body.hidden = asTokens;
    this.#reasoning.hidden = asTokens || !reasoning;
    setText(this.#reasoning.firstChild, streaming && !content ? "Reasoning…" : "Reasoning");
    this.#render(this.#thoughts, reasoning, "markdown");
    this.#render(this.#body, content, format);
    this.#updateCalls(isLast && !running);
    setText(this.#warnings, warnings.join("\n"));
    this.#actions.hidden = streaming;
    this.#retry.hidden = !isLast || Boolean(running);
    setText(this.#facts, this.#describe(isLast));
  }

  #render(element, text, format) {
    if ((this.#rendered.get(element) ?? "") === text) return;
    this.#rendered.set(element, text);
    if (format === "markdown") showBlocks(element, markdownBlocks(text));
    else showBlocks(element, [format === "json" ? codeBlock(text, "json") : plainText(text)]);
  }

  #updateCalls(isAnswerable) {
    const { calls, finish } = this.#reply;
    const whole = finish === "tool_calls";
    this.#calls.hidden = !calls.length;
    this.#sendResults.hidden = !(whole && isAnswerable);
    calls.forEach((call, index) => {
      const card = this.#calls.querySelectorAll(".call")[index] ?? this.#addCall(call);
      setText(card.querySelector("pre"), call.input);
      card.querySelector("label").hidden = !whole;
      card.querySelector("textarea").readOnly = !isAnswerable;
    });
  }

  #addCall(call) {
    const result = Object.assign(make("textarea"), { value: call.result, rows: 2 });
    result.placeholder = "What the tool returned";
    result.addEventListener("input", () => {
      call.result = result.value;
      saveThreads();
    });
    submitOnEnter(result);
    const title = make("p", "", make("span", "hint", "Tool call "), make("code", "", call.name));
    const card = make("div", "call", title, make("pre"), make("label", "field", "Result", result));
    this.#sendResults.before(card);
    return card;
  }

  #describe(isLast) {
    const { finish, model, tokens, rate } = this.#reply;
    return [
      // A stored reply with no end, unless another tab is writing it, was cut by a reload.
      !finish && isLast && replyingElsewhere ? "Being written in another tab" : ENDINGS[finish ?? "failed"],
      model?.split("/").at(-1),
      tokens && counted(tokens, "token"),
      rate && `${rate.toFixed(0)} tokens/s`,
      isOpen("tokens") && !this.#traceView && "Its tokens were not kept",
    ].filter(Boolean).join(" · ");
  }
}

function viewOf(message) {
  if (!views.has(message)) {
    views.set(message, new (message.role === "user" ? QuestionView : ReplyView)(message));
  }
  return views.get(message);
}

function updateMessages() {
  const messages = thread();
  const list = byId("messages");
  const elements = messages.map((message) => viewOf(message).element);
  // Only the tail is replaced, because an element that is moved loses the focus.
  let same = 0;
  while (same < elements.length && list.children[same] === elements[same]) same += 1;
  while (list.children[same]) list.children[same].remove();
  list.append(...elements.slice(same));
  for (const message of messages) viewOf(message).update(message === messages.at(-1));
  byId("welcome").hidden = messages.length > 0;
  byId("stop").hidden = !running;
  byId("send").ariaDisabled = `${Boolean(running)}`;
  if (!inspected?.isConnected) inspect(null, false);
  showFigures(traces.get(messages.at(-1)));
  follow();
}

let frameRequested = false;

// Tokens can come faster than the screen changes.
function updateMessagesSoon() {
  if (frameRequested) return;
  frameRequested = true;
  requestAnimationFrame(() => {
    frameRequested = false;
    updateMessages();
  });
}

// The view follows the end of the chat until the reader scrolls up, and again once they are back.
const scroller = byId("scroller");
let following = true;
let lastScrollTop = 0;

function follow() {
  if (following && thread().length) scroller.scrollTop = scroller.scrollHeight;
}

scroller.addEventListener("scroll", () => {
  const { scrollTop, scrollHeight, clientHeight } = scroller;
  if (scrollHeight - scrollTop - clientHeight < 8) following = true;
  else if (scrollTop < lastScrollTop) following = false;
  lastScrollTop = scrollTop;
});
scroller.addEventListener("click", ({ target }) => {
  // What the reader unfolds or edits must not be scrolled away.
  if (!running && target.closest("summary, .edit")) following = false;
});
const resizes = new ResizeObserver(follow);
resizes.observe(scroller);
resizes.observe(byId("messages"));
