// The images that are attached to the draft: chosen, pasted or dropped.

const MAX_IMAGE_BYTES = 40 * 2 ** 20; // In base64, a larger file nears the limit on a body.
let attached = [];

function thumbnail({ name, url }) {
  return Object.assign(make("img", "thumbnail"), { src: url, alt: name, title: name });
}

function showAttached(images) {
  attached = images;
  byId("attached").replaceChildren(...images.map((image) => {
    const remove = button("", "×", () => setAttached(attached.filter((each) => each !== image)));
    remove.ariaLabel = `Remove ${image.name}`;
    return make("li", "", thumbnail(image), remove);
  }));
}

function setAttached(images) {
  showAttached(images);
  writeRecord("images", images);
}

function readDataUrl(file) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result);
    reader.onerror = () => reject(new Error(`${file.name} could not be read.`));
    reader.readAsDataURL(file);
  });
}

async function attach(files) {
  clearNotices();
  for (const file of [...files]) {
    try {
      if (readFields().mode === "raw") throw new Error("A raw prompt takes no image. Choose Chat.");
      if (!file.type.startsWith("image/")) throw new Error(`${file.name} is not an image.`);
      if (file.size > MAX_IMAGE_BYTES) throw new Error(`${file.name} is larger than 40 MiB.`);
      const url = await readDataUrl(file);
      setAttached([...attached, { name: file.name, url }]);
    } catch (error) {
      showFailure(error);
    }
  }
}

byId("attach").addEventListener("click", () => byId("files").click());
byId("files").addEventListener("change", ({ target }) => {
  attach(target.files);
  target.value = ""; // So that the same file can be chosen again.
});
document.addEventListener("paste", ({ clipboardData }) => {
  // Word processors put a picture of the copied text beside it.
  if (clipboardData.files.length && !clipboardData.types.includes("text/plain")) {
    attach(clipboardData.files);
  }
});
for (const type of ["dragover", "drop"]) {
  document.addEventListener(type, (event) => {
    if (!event.dataTransfer.types.includes("Files")) return;
    event.preventDefault(); // The browser would leave the page to show the file.
    if (type === "drop") attach(event.dataTransfer.files);
  });
}
