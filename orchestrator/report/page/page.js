"use strict";

const root = document.documentElement;
const one = (selector) => document.querySelector(selector);
const all = (selector) => [...document.querySelectorAll(selector)];

function followTheme() {
  const system = matchMedia("(prefers-color-scheme: dark)");
  system.onchange = () => root.classList.toggle("dark", system.matches);
  system.onchange();
  one("#theme").onclick = () => root.classList.toggle("dark");
}

function switchViews() {
  const tabs = all("#tabs button");
  const show = (chosen) => {
    all(".view").forEach((view, index) => view.classList.toggle("current", index === chosen));
    tabs.forEach((tab, index) => tab.setAttribute("aria-pressed", index === chosen));
  };
  tabs.forEach((tab, index) => (tab.onclick = () => show(index)));
  one("#tabs select")?.addEventListener("change", (event) => show(event.target.selectedIndex));
  show(0);
}

// Figures that were not obtained come last either way.
function sortBy(heading) {
  const body = heading.closest("table").tBodies[0];
  const figures = heading.classList.contains("r");
  const before = heading.getAttribute("aria-sort");
  const descending = before ? before === "ascending" : figures;
  for (const other of heading.parentNode.cells) other.removeAttribute("aria-sort");
  heading.setAttribute("aria-sort", descending ? "descending" : "ascending");
  const words = new Intl.Collator("en", { numeric: true });
  const keyed = [...body.rows].map((row) => {
    const cell = row.cells[heading.cellIndex];
    return { row, text: cell.textContent, value: Number(cell.dataset.value) };
  });
  keyed.sort(
    (a, b) =>
      isNaN(a.value) - isNaN(b.value) ||
      (descending ? -1 : 1) * (a.value - b.value || words.compare(a.text, b.text)),
  );
  body.replaceChildren();
  for (const { row } of keyed) body.append(row);
}

function filterConfigs() {
  if (!one("#search")) return;
  const rows = all("#configs tbody tr");
  const texts = rows.map((row) => [...row.cells].map((cell) => cell.textContent.toLowerCase()).join(" "));
  const filter = () => {
    const words = one("#search").value.toLowerCase().split(/\s+/);
    const status = one("#outcome").value;
    rows.forEach((row, index) => {
      const matches = words.every((word) => texts[index].includes(word));
      row.hidden = !matches || (status !== "" && row.dataset.status !== status);
    });
    one("#count").value = `${rows.filter((row) => !row.hidden).length} of ${rows.length}`;
  };
  one("#search").oninput = one("#outcome").oninput = filter;
  filter();
}

function showEntry(target) {
  one("#detail").replaceChildren(one(`#entry-${target.dataset.entry}`).content.cloneNode(true));
  one("dialog").showModal();
}

// The selection stays where the browser keeps the clipboard from a page.
async function copyCommand(button) {
  const code = button.previousElementSibling;
  getSelection().selectAllChildren(code);
  try {
    await navigator.clipboard.writeText(code.textContent);
    button.textContent = "Copied";
  } catch {
    button.textContent = "Selected";
  }
  setTimeout(() => (button.textContent = "Copy"), 1500);
}

document.addEventListener("click", ({ target }) => {
  if (target.matches(".copy")) copyCommand(target);
  else if (target.closest(".sortable th")) sortBy(target.closest("th"));
  else if (target.closest("[data-entry]")) showEntry(target.closest("[data-entry]"));
});
document.addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || !event.target.matches("tr[data-entry]")) return;
  event.preventDefault();
  showEntry(event.target);
});

root.classList.add("live");
followTheme();
switchViews();
filterConfigs();
