// Switches between the modes. The address holds the choice, so a reload or a link keeps it.

import { $ } from "./dom.js";

const tabs = [...document.querySelectorAll("[role=tab]")];
const modeOf = (tab) => tab.getAttribute("aria-controls");

function select(chosen) {
  for (const tab of tabs) {
    tab.ariaSelected = tab === chosen;
    tab.tabIndex = tab === chosen ? 0 : -1;
    $(`#${modeOf(tab)}`).hidden = tab !== chosen;
  }
  $("#system-field").hidden = modeOf(chosen) !== "chat";
  $("#settings-toggle").ariaExpanded = false;
}

function choose(tab) {
  history.replaceState(null, "", `#${modeOf(tab)}`);
  select(tab);
  tab.focus();
}

export function setUpTabs() {
  tabs.forEach((tab, place) => {
    tab.addEventListener("click", () => choose(tab));
    tab.addEventListener("keydown", (event) => {
      const step = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
      if (step) choose(tabs.at((place + step) % tabs.length));
    });
  });
  const followAddress = () => select(tabs.find((tab) => location.hash === `#${modeOf(tab)}`) ?? tabs[0]);
  addEventListener("hashchange", followAddress);
  followAddress();
}
