// Tabs share one chat. Each follows the others, or its next save would overwrite their turns.

const CHANGED_ELSEWHERE = Symbol(); // The reason for stopping a reply when another tab saves.
let replyingElsewhere = false;

async function restoreThreads() {
  const stored = await readRecord("threads");
  if (running) return;
  for (const [mode, messages] of Object.entries(stored ?? {})) {
    // A message that has not changed keeps its object, and with that its view and its tokens.
    const own = threads[mode];
    const isSame = (index) => JSON.stringify(own[index]) === JSON.stringify(messages[index]);
    threads[mode] = messages.map((message, index) => (isSame(index) ? own[index] : message));
  }
  updateMessages();
}

const restoreImages = async () => showAttached((await readRecord("images")) ?? []);

otherTabs.addEventListener("message", ({ data: { name, replying } }) => {
  if (name === "images") return restoreImages();
  replyingElsewhere = replying;
  if (running) running.controller.abort(CHANGED_ELSEWHERE);
  else restoreThreads();
});
window.addEventListener("storage", () => {
  restoreFields();
  updateMessages();
});
