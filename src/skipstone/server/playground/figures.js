// One reply's figures: estimated as its tokens arrive, and then replaced by the server's own.

const ALWAYS_LISTED = ["generated", "drafted", "forced"];

function showFigure(id, value, note = "") {
  byId(id).textContent = value;
  byId(`${id}-note`).textContent = note;
}

const duration = (ms) => (ms < 1000 ? `${ms.toFixed(0)} ms` : `${(ms / 1000).toFixed(2)} s`);
const wholePercent = (part, whole) => `${((100 * part) / whole).toFixed(0)}%`;

class Figures {
  #counts = Object.fromEntries(Object.keys(ORIGINS).map((origin) => [origin, 0]));
  #sentAt = performance.now();
  #firstAt = null;
  #fastForward;

  constructor(fastForward) {
    this.#fastForward = fastForward;
    for (const id of ["saved", "rate", "first", "drafts"]) showFigure(id, "–");
    this.#showLegend();
  }

  count(lines) {
    for (const { origin } of lines) this.#counts[origin] += 1;
    this.#showLegend();
    const { generated, drafted, forced, backtracked } = this.#counts;
    const made = generated + drafted + forced + backtracked;
    const now = performance.now();
    if (!made) return;
    if (this.#firstAt === null) this.#showFirst((this.#firstAt = now) - this.#sentAt);
    this.#showSaved(made, Math.max(1, made - drafted - (this.#fastForward ? forced : 0)));
    const seconds = (now - this.#firstAt) / 1000;
    // Over less than this, tokens that came out of one pass would look infinitely fast.
    if (seconds > 0.2) showFigure("rate", ((made - 1) / seconds).toFixed(0), "so far");
    if (drafted) showFigure("drafts", drafted, "tokens so far");
  }

  settle({ token_usage: usage, mtplx_stats: stats }) {
    this.#showSaved(usage.output_tokens, usage.forward_passes);
    this.#showFirst(1000 * stats.ttft_s);
    const rate = usage.forward_passes > 1 ? stats.decode_tok_s.toFixed(0) : "–";
    showFigure("rate", rate, `${duration(usage.total_latency_ms)} in all`);
    const { accepted_drafts: kept, drafted_tokens: guessed } = stats;
    if (guessed) showFigure("drafts", wholePercent(kept, guessed), `${kept} of ${guessed} tokens`);
    else showFigure("drafts", "–", "nothing was drafted");
  }

  #showSaved(tokens, passes) {
    if (!tokens) return;
    const note = `${tokens} token${tokens > 1 ? "s" : ""} in ${passes} pass${passes > 1 ? "es" : ""}`;
    showFigure("saved", wholePercent(tokens - passes, tokens), note);
  }

  #showFirst(ms) {
    const { input, cached } = this.#counts;
    showFigure("first", duration(ms), `${cached} of ${input + cached} tokens cached`);
  }

  #showLegend() {
    const items = Object.entries(this.#counts)
      .filter(([origin, count]) => count || ALWAYS_LISTED.includes(origin))
      .map(([origin, count]) => {
        const item = make("li", "", make("span", `token ${origin}`, origin), `${count || ""}`);
        item.title = ORIGINS[origin];
        return item;
      });
    byId("legend").replaceChildren(...items);
  }
}
