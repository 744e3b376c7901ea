// Pages are complete without this file. It adds shortcuts, and keeps their refreshing out of the way.
"use strict";

const on = (type, handler) => document.addEventListener(type, handler);
const all = (selector) => [...document.querySelectorAll(selector)];

// The cookie has taken over, so the token need not stay in the address bar.
const address = new URL(location.href);
if (address.searchParams.has("token")) {
  address.searchParams.delete("token");
  history.replaceState(null, "", address);
}

on("keydown", (event) => {
  if (event.ctrlKey || event.metaKey || event.altKey || event.target.matches("textarea, select, input:not([type=checkbox])")) return;
  if (event.key === "/") {
    event.preventDefault();
    document.getElementById("search")?.focus();
  } else if (event.key === "j" || event.key === "k") {
    const links = all(".message a, a.parked");
    const row = document.activeElement.closest("tr, .pipeline");
    const at = links.findIndex((link) => row?.contains(link));
    links[Math.max(0, at + (event.key === "j" ? 1 : -1))]?.focus();
  } else if (event.key === "x") {
    document.activeElement.closest("tr")?.querySelector("input")?.click();
  }
});

on("click", async (event) => {
  const button = event.target.closest("button");
  if (!button) return;
  if ("back" in button.dataset) history.back();
  if (button.dataset.confirm && !confirm(button.dataset.confirm)) event.preventDefault();
  if (button.dataset.copy) {
    await navigator.clipboard.writeText(button.dataset.copy);
    button.classList.add("copied");
    setTimeout(() => button.classList.remove("copied"), 1200);
  }
});
// Browsers offer the clipboard only on loopback and over TLS.
document.documentElement.classList.toggle("clipboard", "clipboard" in navigator);

function showChoices() {
  const boxes = all("tbody input[type=checkbox]");
  const ticked = boxes.filter((box) => box.checked).length;
  const master = document.getElementById("tick-all");
  if (master) {
    master.checked = ticked === boxes.length;
    master.indeterminate = ticked > 0 && !master.checked;
    document.getElementById("ticked").value = ticked;
  }
  const discard = document.querySelector("#confirm #run");
  if (discard) discard.disabled = !document.querySelector("#confirm .saved, #no-copy:checked");
}
on("change", (event) => {
  if (event.target.id === "tick-all") all("tbody input[type=checkbox]").forEach((box) => (box.checked = event.target.checked));
  showChoices();
});
on("htmx:afterSettle", showChoices);
addEventListener("pageshow", showChoices);

// Options that are changed, but not yet planned, must not seem to apply.
on("input", (event) => {
  const run = document.getElementById("run");
  if (run && event.target.closest("#options")) run.disabled = true;
});

on("htmx:beforeRequest", (event) => {
  if (document.hidden) event.preventDefault();
});

// A refresh would undo a selection, or take a button from under a click.
let pressing = false;
on("pointerdown", () => (pressing = true));
for (const type of ["pointerup", "pointercancel", "contextmenu"]) on(type, () => (pressing = false));
on("htmx:beforeSwap", (event) => {
  const part = event.detail.target;
  const selection = getSelection();
  if (pressing || part.querySelector("tbody input:checked") || (!selection.isCollapsed && part.contains(selection.anchorNode))) {
    event.detail.shouldSwap = false;
  }
});

on("htmx:afterRequest", (event) => {
  const status = event.detail.xhr.status;
  // The whole page says better than a part of it that a plan has expired, or a login has.
  if ([401, 403, 404].includes(status)) location.reload();
  else document.getElementById("offline").hidden = status >= 200 && status < 400;
});
