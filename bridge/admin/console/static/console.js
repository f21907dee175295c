"use strict";
// All HTML that this script inserts was rendered and escaped by the server. Other text goes in as text nodes.

const REFRESH_INTERVAL_MS = 2000;
const REQUEST_TIMEOUT_MS = 15000;
const TOAST_DURATION_MS = 5000;
const TIME_UNITS = [["day", 86400], ["hour", 3600], ["minute", 60], ["second", 1]];
const relativeFormat = new Intl.RelativeTimeFormat("en", { style: "short" });
const localFormat = new Intl.DateTimeFormat(undefined, { dateStyle: "medium", timeStyle: "medium" });
const clockFormat = new Intl.DateTimeFormat(undefined, { timeStyle: "medium" });
const getElement = (id) => document.getElementById(id);

function sendRequest(url, options) {
  return fetch(url, { ...options, headers: { "X-Session-Key": localStorage.sessionKey ?? "none" } });
}

async function fetchPage() {
  const response = await sendRequest(location.href, { signal: AbortSignal.timeout(REQUEST_TIMEOUT_MS) });
  return { response, page: new DOMParser().parseFromString(await response.text(), "text/html") };
}

// Theme

if (localStorage.theme) document.documentElement.dataset.theme = localStorage.theme;

function switchTheme() {
  const systemTheme = matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light";
  const currentTheme = document.documentElement.dataset.theme ?? systemTheme;
  localStorage.theme = document.documentElement.dataset.theme = currentTheme === "dark" ? "light" : "dark";
}

// Times

function formatRelativeTime(date) {
  const seconds = (date - Date.now()) / 1000;
  const unit = TIME_UNITS.find(([, length]) => Math.abs(seconds) >= length);
  return unit ? relativeFormat.format(Math.trunc(seconds / unit[1]), unit[0]) : "now";
}

function localizeTimes(root) {
  for (const element of root.querySelectorAll("time")) {
    const date = new Date(element.dateTime);
    const format = { local: localFormat, clock: clockFormat }[element.dataset.style];
    element.textContent = format ? format.format(date) : formatRelativeTime(date);
    element.title = `${localFormat.format(date)}\n${date.toISOString()}`;
  }
  for (const input of root.querySelectorAll("[data-timestamp-field]")) {
    const timestampField = input.form.elements[input.dataset.timestampField];
    if (timestampField.value) {
      const date = new Date(Number(timestampField.value));
      input.value = new Date(date - date.getTimezoneOffset() * 60000).toISOString().slice(0, 16);
    }
    input.oninput = () => (timestampField.value = input.value && new Date(input.value).getTime());
  }
}

function setHtml(element, html) {
  element.innerHTML = html;
  localizeTimes(element);
}

// Live updates

/** Make `current` equal to `next` in place, which preserves focus, selection and open disclosures. */
function patchNode(current, next) {
  if (current.nodeType !== Node.ELEMENT_NODE) {
    if (current.nodeValue !== next.nodeValue) current.nodeValue = next.nodeValue;
    return;
  }
  for (const name of new Set([...current.getAttributeNames(), ...next.getAttributeNames()])) {
    const value = next.getAttribute(name);
    if (name === "open" || value === current.getAttribute(name)) continue;
    if (value === null) current.removeAttribute(name);
    else current.setAttribute(name, value);
  }
  const getKey = (node) => `${node.nodeName}#${node.nodeType === Node.ELEMENT_NODE ? node.getAttribute("id") : ""}`;
  const candidates = Map.groupBy(current.childNodes, getKey);
  const children = [...next.childNodes].map((child) => {
    const match = candidates.get(getKey(child))?.shift();
    if (match) patchNode(match, child);
    return match ?? child;
  });
  for (const unmatched of [...candidates.values()].flat()) unmatched.remove();
  // Moving an element would blur it, so text nodes and new elements are inserted around the elements that stay.
  children.forEach((child, index) => {
    while (child.parentNode === current && current.childNodes[index] !== child && current.childNodes[index].nodeType !== Node.ELEMENT_NODE) {
      current.childNodes[index].remove();
    }
    if (current.childNodes[index] !== child) current.insertBefore(child, current.childNodes[index] ?? null);
  });
}

let refreshCount = 0;

async function refreshPage() {
  const refreshNumber = ++refreshCount;
  try {
    const { response, page } = await fetchPage();
    if (refreshNumber !== refreshCount) return;
    if ([401, 403, 404].includes(response.status)) return location.reload();
    if (!response.ok) throw new Error(response.statusText);
    for (const region of page.querySelectorAll("[data-live]")) {
      localizeTimes(region);
      patchNode(getElement(region.id), region);
    }
    getElement("connection-error").hidden = true;
  } catch {
    getElement("connection-error").hidden = false;
  }
}

/** Update a dialog that waits for the server's state to change. */
async function refreshDialog() {
  const form = getElement("dialog").querySelector("[data-poll]")?.closest("form");
  if (!form) return;
  const errorElement = form.querySelector("[data-error]");
  try {
    const result = await postForm(form);
    patchNode(form, new DOMParser().parseFromString(result.dialog, "text/html").forms[0]);
  } catch (error) {
    Object.assign(errorElement, { textContent: error.message, hidden: false });
  }
}

async function refreshPeriodically() {
  for (;;) {
    await new Promise((resolve) => setTimeout(resolve, REFRESH_INTERVAL_MS));
    if (!document.hidden) await (getElement("dialog").open ? refreshDialog() : refreshPage());
  }
}

// Actions

let toastTimer;

function showToast(text, tone = "") {
  Object.assign(getElement("toast"), { textContent: text, className: tone });
  clearTimeout(toastTimer);
  toastTimer = setTimeout(() => getElement("toast").replaceChildren(), TOAST_DURATION_MS);
}

/** Throws an Error with the server's message unless the response is a success. */
async function postRequest(path, body) {
  const response = await sendRequest(path, { method: "POST", body }).catch(() => {
    throw new Error("The bridge did not answer. Check whether the action took effect before you repeat it.");
  });
  if (response.ok) return response;
  const result = await response.json().catch(() => ({}));
  throw new Error(result.error ?? `The request failed with HTTP ${response.status}`);
}

async function postForm(form) {
  return (await postRequest(form.getAttribute("action"), new URLSearchParams(new FormData(form)))).json();
}

/** Submit `form`, and apply the `ActionResult` that the server returns. */
async function submitAction(form) {
  const dialog = getElement("dialog");
  if (form.ariaBusy) return;
  form.ariaBusy = "true";
  try {
    const result = await postForm(form);
    dialog.close();
    if (result.location) {
      sessionStorage.toast = result.message;
      location.assign(result.location);
    } else if (result.dialog) {
      setHtml(dialog, result.dialog);
      dialog.showModal();
    } else if (result.fragment) {
      const container = form.closest("[data-replaceable]");
      setHtml(container, result.fragment);
      container.focus({ preventScroll: true });
    } else {
      showToast(result.message);
      await refreshPage();
    }
  } catch (error) {
    const errorElement = form.querySelector("[data-error]");
    if (errorElement) Object.assign(errorElement, { textContent: error.message, hidden: false });
    else showToast(error.message, "danger");
  } finally {
    form.ariaBusy = null;
  }
}

/** Replace `button` with the parts of the large event that it names, and a download of its JSON. */
async function showLargeEvent(button) {
  const createElement = (tag, properties) => Object.assign(document.createElement(tag), properties);
  // The media type is fixed, so that the browser downloads the file and never renders it.
  const createDownload = (name, content) => {
    const href = URL.createObjectURL(new Blob([content], { type: "application/octet-stream" }));
    return createElement("a", { className: "button compact", href, download: name, textContent: name });
  };
  const { taskId, seq } = button.dataset;
  const response = await postRequest("/api/task/content", JSON.stringify({ id: taskId, after: seq - 1 }));
  const [{ body }] = (await response.json()).events;
  const messages = [body, body.artifact, ...(body.history ?? []), body.status?.message, ...(body.artifacts ?? [])];
  const parts = messages.flatMap((message) => message?.parts ?? []);
  const container = createElement("div", { className: "message" });
  const downloads = createElement("div", { className: "row" });
  for (const part of parts) {
    if (part.raw) downloads.append(createDownload(part.filename || "file", Uint8Array.from(atob(part.raw), (c) => c.charCodeAt(0))));
    else container.append(createElement("p", { className: "verbatim scroll", tabIndex: 0, textContent: part.text ?? part.url ?? JSON.stringify(part.data, null, 2) }));
  }
  downloads.append(createDownload(`event-${seq}.json`, JSON.stringify(body)));
  container.append(downloads);
  button.replaceWith(container);
}

async function copyText(button) {
  await navigator.clipboard.writeText(button.dataset.copy);
  // The toast is behind an open dialog, so the button shows the result too.
  button.classList.add("copied");
  setTimeout(() => button.classList.remove("copied"), REFRESH_INTERVAL_MS);
  showToast("Copied");
}

// Playground

function startPlayground(form) {
  const { text: textField, files: fileField, send: sendButton, cancel: cancelButton } = form.elements;
  const transcript = getElement("transcript");
  const agent = form.dataset.agent;
  // The `task` of the latest frame that had one.
  let task = {};
  let isStreaming = false;

  function updateControls() {
    sendButton.disabled = isStreaming;
    sendButton.textContent = task.needs_input ? "Answer" : "Send";
    cancelButton.hidden = !task.is_open;
  }

  function appendMessage(element) {
    transcript.querySelector(".empty")?.remove();
    const previous = element.id && getElement(element.id);
    if (previous) previous.replaceWith(element);
    else transcript.append(element);
    transcript.scrollTop = transcript.scrollHeight;
  }

  function applyFrame(frame) {
    if (frame.raw) {
      getElement("frames").querySelector("p")?.remove();
      getElement("frames").append(Object.assign(document.createElement("pre"), { textContent: frame.raw }));
    }
    for (const [id, html] of Object.entries(frame.panels)) setHtml(getElement(id), html);
    for (const html of frame.messages) {
      appendMessage(document.createRange().createContextualFragment(html).firstElementChild);
    }
    if (frame.chunk) getElement(frame.chunk.element_id).lastElementChild.append(frame.chunk.text);
    task = frame.task ?? task;
    updateControls();
  }

  /** Apply each `Frame` of the response, which has one on each line. */
  async function callAgent(operation, fields, onResponse) {
    try {
      const response = await postRequest(`/playground/calls/${operation}`, JSON.stringify({ agent, ...fields }));
      onResponse?.();
      const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
      let partialLine = "";
      for (let chunk; !(chunk = await reader.read()).done; ) {
        const lines = chunk.value.split("\n");
        lines[0] = partialLine + lines[0];
        partialLine = lines.pop();
        for (const line of lines) applyFrame(JSON.parse(line));
      }
    } catch (error) {
      appendMessage(Object.assign(document.createElement("div"), { className: "message danger", textContent: error.message }));
    }
  }

  function readFilePart(file) {
    return new Promise((resolve, reject) => {
      const reader = new FileReader();
      reader.onload = () => resolve({ raw: reader.result.split(",").at(-1), filename: file.name, mediaType: file.type });
      reader.onerror = () => reject(new Error(`${file.name} cannot be read`));
      reader.readAsDataURL(file);
    });
  }

  async function sendMessage() {
    if (isStreaming || !(textField.value.trim() || fileField.files.length)) return;
    isStreaming = true;
    updateControls();
    try {
      const parts = await Promise.all([...fileField.files].map(readFilePart));
      if (textField.value.trim()) parts.unshift({ text: textField.value });
      const fields = { parts, context_id: task.context_id, task_id: task.needs_input ? task.id : "" };
      await callAgent("send", fields, () => form.reset());
    } catch (error) {
      showToast(error.message, "danger");
    }
    isStreaming = false;
    updateControls();
  }

  form.addEventListener("submit", (event) => {
    event.preventDefault();
    sendMessage();
  });
  textField.addEventListener("keydown", (event) => {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    sendMessage();
  });
  cancelButton.addEventListener("click", () => callAgent("cancel", { task_id: task.id }));
  callAgent("card");
}

// Event handlers

document.addEventListener("click", async ({ target }) => {
  const button = target.closest("button");
  if (!button) return;
  try {
    if (button.id === "theme") switchTheme();
    else if ("close" in button.dataset) getElement("dialog").close();
    else if ("copy" in button.dataset) await copyText(button);
    else if ("seq" in button.dataset) await showLargeEvent(button);
  } catch (error) {
    showToast(error.message, "danger");
  }
});

document.addEventListener("submit", (event) => {
  const form = event.target;
  if (event.defaultPrevented) return;
  event.preventDefault();
  if (form.method === "post") return submitAction(form);
  const filters = [...new FormData(form)].map(([name, value]) => [name, value.trim()]).filter(([, value]) => value);
  location.assign(form.getAttribute("action") + (filters.length ? `?${new URLSearchParams(filters)}` : ""));
});

document.addEventListener("keydown", (event) => {
  if (event.key !== "/" || event.target.closest("input, textarea, select") || !getElement("search")) return;
  event.preventDefault();
  getElement("search").focus();
});

/** Replace the loader, which the server returns for a request without the session key. */
async function loadPage() {
  try {
    const { response, page } = await fetchPage();
    if (!response.headers.get("Content-Type").startsWith("text/html")) throw new Error(response.statusText);
    document.title = page.title;
    document.body.replaceWith(page.body);
  } catch {
    getElement("connection-error").hidden = false;
  }
}

document.addEventListener("DOMContentLoaded", async () => {
  if (getElement("loader")) await loadPage();
  localizeTimes(document);
  if (sessionStorage.toast) showToast(sessionStorage.toast);
  delete sessionStorage.toast;
  // A new key's secret must not stay in the page.
  getElement("dialog")?.addEventListener("close", ({ target }) => target.open || target.replaceChildren());
  if (document.querySelector("[data-live]")) refreshPeriodically();
  if (getElement("composer")) startPlayground(getElement("composer"));
});
