// Connects the page's controls to the chat, and restores what this browser has kept.

function showExamples() {
  for (const [mode, examples] of Object.entries(EXAMPLES)) {
    for (const [name, example] of Object.entries(examples)) {
      const card = button(`example ${mode}-only`, make("strong", "", name), () => sendExample(example));
      card.append(make("span", "hint", example.about));
      byId("examples").append(card);
    }
  }
}

function closePanel(panel) {
  showPanel(panel, false);
  byId(`${panel}-toggle`).focus();
}

// Each press undoes one thing, the most urgent first.
function onEscape() {
  if (running) stop();
  else if (pinned && isOpen("tokens")) inspect(inspected, false);
  else if (isOpen("settings")) closePanel("settings");
  else if (isOpen("tokens")) closePanel("tokens");
}

for (const field of FIELDS) {
  // A radio button or a menu may be set without an `input` event, as by assistive tools.
  for (const type of ["input", "change"]) field.addEventListener(type, saveFields);
  if (field.name === "mode") field.addEventListener("change", () => {
    following = true;
    updateMessages();
  });
}
for (const panel of ["settings", "tokens"]) {
  byId(`${panel}-toggle`).addEventListener("click", () => showPanel(panel, !isOpen(panel)));
}
narrowScreen.addEventListener("change", () => isOpen("tokens") && showPanel("tokens", true));
byId("settings-panel").addEventListener("input", clearFieldError);
byId("unpin").addEventListener("click", () => inspect(inspected, false));
byId("new-chat").addEventListener("click", newChat);
byId("stop").addEventListener("click", stop);
byId("composer").addEventListener("submit", (event) => {
  event.preventDefault();
  sendDraft();
});
submitOnEnter(byId("draft"));
document.addEventListener("keydown", (event) => {
  if (event.defaultPrevented || event.isComposing) return;
  if (event.key === "Escape") onEscape();
  if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) {
    event.preventDefault();
    sendDraft();
  }
});

showExamples();
restoreFields();
await Promise.all([restoreThreads(), restoreImages()]);
document.body.inert = false; // Until now, a message would have replaced the stored chat.
focusDraft();
loadModels();
