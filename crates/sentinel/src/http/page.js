// Reloads the page every two seconds, and preserves expanded failovers, the focus and the text selection.

const REFRESH_PERIOD_MS = 2000;
const FETCH_TIMEOUT_MS = 4000;

async function refreshPage() {
  const response = await fetch(location.href, { signal: AbortSignal.timeout(FETCH_TIMEOUT_MS) });
  const newMain = new DOMParser().parseFromString(await response.text(), "text/html").querySelector("main");
  const oldMain = document.querySelector("main");
  const isOpenByKey = new Map([...oldMain.querySelectorAll("details")].map((item) => [item.dataset.key, item.open]));
  for (const item of newMain.querySelectorAll("details")) {
    item.open = isOpenByKey.get(item.dataset.key) ?? item.open;
  }
  if (getSelection().isCollapsed) {
    const focusedKey = document.activeElement.closest("details")?.dataset.key;
    oldMain.replaceWith(newMain);
    [...newMain.querySelectorAll("details")]
      .find((item) => item.dataset.key === focusedKey)
      ?.firstElementChild.focus({ preventScroll: true });
  }
}

async function pollStatus() {
  const hasRefreshed = await refreshPage().then(() => true, () => false);
  document.getElementById("stale").hidden = hasRefreshed;
  setTimeout(pollStatus, REFRESH_PERIOD_MS);
}

setTimeout(pollStatus, REFRESH_PERIOD_MS);
