// Every page works without this. It adds live updates, the theme switch and a few conveniences.
"use strict";

const REFRESH_MS = 2000;
const PATIENCE_MS = 15000;
const root = document.documentElement;
const all = (selector, within = document) => [...within.querySelectorAll(selector)];

function storedTheme(theme) {
  try {
    if (theme) localStorage.setItem("theme", theme);
    return localStorage.getItem("theme");
  } catch {
    return theme; // Storage can be turned off.
  }
}

function setUpTheme() {
  const button = document.getElementById("theme");
  button.hidden = false;
  button.addEventListener("click", () => {
    const system = matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light";
    root.dataset.theme = storedTheme((root.dataset.theme || system) === "dark" ? "light" : "dark");
  });
}

// Changes only what differs, so that focus, scrolling and a click under way all survive.
function patch(old, fresh) {
  if (old.isEqualNode(fresh)) return;
  if (old.nodeName !== fresh.nodeName) return old.replaceWith(fresh);
  if (old.nodeType !== Node.ELEMENT_NODE) return void (old.nodeValue = fresh.nodeValue);
  for (const name of old.getAttributeNames()) {
    if (!fresh.hasAttribute(name)) old.removeAttribute(name);
  }
  for (const { name, value } of fresh.attributes) old.setAttribute(name, value);
  const [before, after] = [[...old.childNodes], [...fresh.childNodes]];
  after.forEach((node, index) => (before[index] ? patch(before[index], node) : old.append(node)));
  before.slice(after.length).forEach((node) => node.remove());
}

let typing = false;

async function refresh() {
  const options = { headers: { "X-Live": "1" }, signal: AbortSignal.timeout(PATIENCE_MS) };
  const response = await fetch(location.href, options);
  if ([401, 403, 404].includes(response.status)) {
    // Leaving would lose what is being typed. A reload would submit the last form again.
    if (typing) throw new Error(response.statusText);
    return location.replace(location.pathname + location.search);
  }
  if (!response.ok) throw new Error(response.statusText);
  const page = new DOMParser().parseFromString(await response.text(), "text/html");
  for (const region of all("[data-live]")) patch(region, page.getElementById(region.id));
}

function setUpLiveUpdates() {
  if (!document.querySelector("[data-live]")) return;
  const button = document.getElementById("live");
  const show = (state) => (button.textContent = button.dataset.state = state);
  const paused = () => button.dataset.state === "Paused";
  button.hidden = false;
  button.addEventListener("click", () => show(paused() ? "Live" : "Paused"));
  show("Live");

  async function tick() {
    if (!paused() && !document.hidden && getSelection().isCollapsed) {
      const state = await refresh().then(() => "Live", () => "Offline");
      if (!paused()) show(state);
    }
    setTimeout(tick, REFRESH_MS);
  }
  setTimeout(tick, REFRESH_MS);
}

function setUpSelection() {
  const everything = document.getElementById("select-all");
  if (!everything) return;
  const boxes = all("[name=sequence]", everything.form);
  function review(event) {
    if (event?.target === everything) boxes.forEach((box) => (box.checked = everything.checked));
    const ticked = boxes.filter((box) => box.checked).length;
    everything.checked = ticked === boxes.length;
    everything.indeterminate = ticked > 0 && ticked < boxes.length;
    all("[data-needs-selection]").forEach((button) => (button.disabled = !ticked));
  }
  everything.form.addEventListener("change", review);
  addEventListener("pageshow", () => review());
  review();
}

function setUpCopying() {
  for (const button of all("[data-copy]")) {
    button.hidden = false;
    button.addEventListener("click", async () => {
      const source = document.getElementById(button.dataset.copy);
      try {
        await navigator.clipboard.writeText(source.textContent);
        button.textContent = "Copied";
        setTimeout(() => (button.textContent = "Copy"), 1500);
      } catch {
        getSelection().selectAllChildren(source); // Plain HTTP has no clipboard.
      }
    });
  }
}

// The second half of a double click would find the work done, and report that as a failure.
let submittedAt = -Infinity;
function submitOnce(event) {
  if (event.target.method !== "post") return;
  if (event.timeStamp - submittedAt < PATIENCE_MS) return event.preventDefault();
  submittedAt = event.timeStamp;
}

// If the first half was answered quickly, the second lands on whatever the new page has there.
function ignoreSecondClick(event) {
  if (event.detail > 1 && event.target.closest("button")?.form) event.preventDefault();
}

function focusSearchOnSlash(event) {
  const search = document.querySelector("[type=search]");
  if (event.key === "/" && search && !event.target.matches("input, textarea")) {
    event.preventDefault();
    search.focus();
  }
}

// Before the first paint, so that the other theme never flashes.
if (storedTheme()) root.dataset.theme = storedTheme();

addEventListener("click", ignoreSecondClick);
addEventListener("input", (event) => (typing ||= event.target.form?.method === "post"));
addEventListener("submit", submitOnce);
addEventListener("pageshow", () => (submittedAt = -Infinity));
addEventListener("keydown", focusSearchOnSlash);
addEventListener("DOMContentLoaded", () => {
  setUpTheme();
  setUpLiveUpdates();
  setUpSelection();
  setUpCopying();
});
