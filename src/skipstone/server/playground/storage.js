// What the page keeps in this browser. None of it is stored on the server.
//
// The fields go in localStorage, whose writes are done before the page can close. The messages go
// in IndexedDB, since one photo would overflow localStorage. The API key goes in sessionStorage,
// so it ends with the tab.

const STORE = `skipstone ${location.pathname}`; // A proxy may have several servers on one origin.
const otherTabs = new BroadcastChannel(STORE);

function readStored(area) {
  try {
    return JSON.parse(window[area].getItem(STORE));
  } catch {
    return null; // Storage is turned off, which the first write reports.
  }
}

function writeStored(area, value) {
  try {
    window[area].setItem(STORE, JSON.stringify(value));
  } catch (error) {
    reportUnsaved(error);
  }
}

let database = null;

function openDatabase() {
  database ??= new Promise((resolve, reject) => {
    const request = indexedDB.open(STORE, 1);
    request.onupgradeneeded = () => request.result.createObjectStore("records");
    request.onsuccess = () => resolve(request.result);
    request.onerror = () => reject(request.error);
  });
  return database;
}

const openRecords = async (mode) => (await openDatabase()).transaction("records", mode).objectStore("records");

async function readRecord(name) {
  try {
    const request = (await openRecords("readonly")).get(name);
    return await new Promise((resolve, reject) => {
      request.onsuccess = () => resolve(request.result);
      request.onerror = () => reject(request.error);
    });
  } catch {
    return null;
  }
}

// The other tabs are then sent the record's `name`, with any `details`.
async function writeRecord(name, value, details) {
  try {
    const { transaction } = (await openRecords("readwrite")).put(value, name);
    transaction.commit(); // At once, since the page may be about to close.
    await new Promise((resolve, reject) => {
      transaction.oncomplete = resolve;
      transaction.onabort = () => reject(transaction.error);
    });
    otherTabs.postMessage({ name, ...details });
  } catch (error) {
    reportUnsaved(error);
  }
}

let reportedUnsaved = false;

function reportUnsaved(error) {
  if (reportedUnsaved) return;
  reportedUnsaved = true;
  showNote(`This browser could not save the chat, so a reload will lose it. ${error?.message ?? ""}`);
}
