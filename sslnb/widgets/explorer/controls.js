// The explorer's small parts.

const count = (number) => number.toLocaleString("en");
const percent = (share) => `${Math.round(100 * share)}%`;
const images = (number) => `${count(number)} image${number === 1 ? "" : "s"}`;
const dot = (colour) => h("i.dot", { style: `background:${colour}` });
const picture = (url) =>
  url ? h("img", { src: url, alt: "", draggable: "false" }) : h("span.blank", null, "no image");
const onEnter = (then) => (event) => event.key === "Enter" && then(event);
const leaveOnEnter = onEnter((event) => event.target.blur()); // JupyterLab keeps Enter from ending an edit

function pager(what, { page, pages }, turn) {
  const step = (text, to, name) =>
    button(text, () => turn(to), { "aria-label": `${name} ${what}`, disabled: to < 0 || to >= pages });
  // The box is corrected here, because the kernel sends nothing if the page stays the same.
  const onchange = () => {
    const asked = box.value === "" ? page + 1 : Math.round(box.value);
    box.value = Math.min(Math.max(asked, 1), pages);
    turn(box.value - 1);
  };
  const box = h("input", {
    type: "number",
    min: 1,
    max: pages,
    value: page + 1,
    "aria-label": `Page of ${what}`,
    onchange,
    onkeydown: leaveOnEnter,
  });
  box.style.width = `${String(pages).length + 1.5}ch`;
  return (
    pages > 1 &&
    h("span.pager", null, step("‹", page - 1, "Previous"), box, `of ${count(pages)}`, step("›", page + 1, "Next"))
  );
}

/** The bands that are shown: one as grey, two as magenta and green, or three as red, green and blue. */
function bandMenus({ names, shown }, choose) {
  const options = names.map((name, band) => [band, name]);
  const menus = ["First band", "Second band", "Third band"].map((label, place) =>
    menu(label, place ? [[null, "–"], ...options] : options, shown[place] ?? null, (band) =>
      choose(band == null ? shown.slice(0, place) : [...shown.slice(0, place), band, ...shown.slice(place + 1)]),
    ),
  );
  menus[2].disabled = shown.length < 2;
  return h(`span.joined.bands.of${shown.length}`, null, h("label", null, "Bands"), menus);
}

/** Fill a bar again, and give the keyboard back to the control that had it. */
function refill(bar, ...children) {
  const label = bar.contains(document.activeElement) && document.activeElement.getAttribute("aria-label");
  fill(bar, ...children);
  if (label)
    [...bar.querySelectorAll("[aria-label]")].find((each) => each.ariaLabel === label)?.focus({ preventScroll: true });
}
