// A trace on the page: its tokens, the inspector and the captures.

const ORIGINS = {
  generated: "Sampled by the model.",
  drafted: "Guessed ahead, and confirmed by the model.",
  forced: "The constraint left no choice.",
  injected: "Put in by a step callback.",
  backtracked: "Taken back, and not part of the reply.",
  input: "Part of the prompt.",
  cached: "Part of the prompt, found in the prefix cache.",
};

const byId = (id) => document.getElementById(id);

// All text reaches the page through `append` or `textContent`, neither of which reads markup.
function make(tag, className, ...children) {
  const element = document.createElement(tag);
  element.className = className;
  element.append(...children);
  return element;
}

function percent(share) {
  return share < 0.0005 ? "<0.1%" : `${(100 * share).toFixed(1)}%`;
}

const BLANKS = { " ": "␣", "\n": "↵", "\r": "␍", "\t": "⇥" };
const spelt = (text) => make("code", "", text.replace(/[ \n\r\t]/g, (blank) => BLANKS[blank]));

// One stop for the Tab key, however many tokens it holds. The arrow keys move within it.
class TokenList {
  #element;
  #lines = new WeakMap();
  #decoder;
  #stop;

  constructor(element) {
    this.#element = element;
    this.clear();
    element.addEventListener("mouseover", ({ target }) => this.#show(target));
    element.addEventListener("focusin", ({ target }) => this.#show(target));
    element.addEventListener("keydown", (event) => this.#move(event));
  }

  clear() {
    this.#element.replaceChildren();
    this.#decoder = new TextDecoder("utf-8", { ignoreBOM: true });
    this.#stop = null;
  }

  add(lines) {
    if (!lines.length) return;
    const box = this.#element;
    const following = box.scrollHeight - box.scrollTop - box.clientHeight < 40;
    box.append(...lines.map((line) => this.#token(line)));
    if (!this.#stop) this.#stopAt(box.firstChild);
    if (following) box.scrollTop = box.scrollHeight;
  }

  #token(line) {
    // A character of several tokens shows on the last of them.
    const decoder = line.origin === "backtracked" ? new TextDecoder() : this.#decoder;
    const text = decoder.decode(Uint8Array.from(line.bytes), { stream: true });
    const token = make("span", `token ${line.origin}`, text);
    token.classList.toggle("break", text.startsWith("\n"));
    token.classList.toggle("whole", !text.includes("\n"));
    token.setAttribute("role", "option");
    token.setAttribute("aria-label", `${line.token}, ${line.origin}`);
    token.tabIndex = -1;
    this.#lines.set(token, line);
    return token;
  }

  #stopAt(token) {
    if (this.#stop) this.#stop.tabIndex = -1;
    this.#stop = token;
    token.tabIndex = 0;
  }

  #show(token) {
    if (!this.#lines.has(token)) return;
    if (token === document.activeElement) this.#stopAt(token);
    document.querySelector("[aria-selected]")?.removeAttribute("aria-selected");
    token.setAttribute("aria-selected", "true");
    inspect(this.#lines.get(token));
  }

  #move(event) {
    const { previousSibling, nextSibling } = event.target;
    const moves = {
      ArrowLeft: previousSibling,
      ArrowUp: previousSibling,
      ArrowRight: nextSibling,
      ArrowDown: nextSibling,
      Home: this.#element.firstChild,
      End: this.#element.lastChild,
    };
    if (!(event.key in moves) || event.altKey || !this.#lines.has(event.target)) return;
    event.preventDefault();
    moves[event.key]?.focus();
  }
}

function inspect(line) {
  const inspector = byId("inspector");
  if (!line) {
    const hint = "Point at a token, or reach it with Tab and the arrow keys, to see what else " +
      "the model considered.";
    inspector.replaceChildren(make("p", "hint", hint));
    return;
  }
  const facts = [ORIGINS[line.origin], `Id ${line.token_id}`];
  if (line.prob !== null) facts[1] += `, ${line.latency_ms.toFixed(1)} ms`;
  inspector.className = line.origin;
  inspector.replaceChildren(
    make("p", "", make("span", "token", line.origin), spelt(line.token)),
    make("p", "hint", `${facts.join(" ")}.`),
  );
  if (line.prob === null) return;
  const listed = line.top.some((other) => other.token_id === line.token_id);
  const rows = (listed ? line.top : [...line.top, line]).map((each) => alternative(each, line));
  inspector.append(make("table", "", make("tbody", "", ...rows)));
}

function alternative(other, line) {
  const state = other.token_id === line.token_id ? "chosen" : other.masked ? "masked" : "";
  const bar = make("div", "bar");
  bar.style.width = `${100 * other.prob}%`;
  return make(
    "tr",
    state,
    make("td", "", spelt(other.token)),
    make("td", "share", bar),
    make("td", "number", percent(other.prob)),
    make("td", "hint", state),
  );
}

function showCaptures(captures) {
  const rows = captures.map(({ name, text, logprob, append }) => make(
    "tr",
    "",
    make("td", "", append ? `${name}[]` : name),
    make("td", "", make("code", "", text)),
    make("td", "number", logprob === null ? "" : percent(Math.exp(logprob))),
  ));
  byId("captures").append(...rows);
  byId("captures-card").hidden = !byId("captures").firstChild;
}
