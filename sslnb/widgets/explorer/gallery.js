// The explorer's lower half: a page of thumbnails, and one image with its neighbours.

function galleryPanel(act, scene) {
  const [tabs, shelf, tiles, detail] = ["bar", "bar.shelf", "tiles", "detail"].map((name) => h(`div.${name}`));
  const lower = h("div.lower", null, h("section.panel", null, shelf, tiles), detail);

  function drawShelf(state) {
    const { title, kind, cluster, key, ticked, orders, order, views, excluded, others } = state;
    const tab = (name) =>
      button(name === "excluded" && excluded ? `excluded (${count(excluded)})` : name, () => act("view", name), {
        "aria-pressed": String(kind === name),
      });
    fill(tabs, h("span.quiet", null, "Review"), views.map(tab));
    const onchange = ({ target }) => {
      act("rename", cluster, target.value, key);
      if (!target.value.trim()) target.value = title; // the kernel sends nothing if there was no name to take back
    };
    const verb = kind === "excluded" ? "Restore" : "Exclude";
    const once = (event) => event.detail < 2 && act(verb.toLowerCase()); // a second click would take all the rest
    refill(
      shelf,
      cluster == null
        ? h("b.what", null, title)
        : h("input.name", {
            value: title,
            "aria-label": "Cluster name",
            title: "Type a name for this cluster",
            onchange,
            onkeydown: leaveOnEnter,
          }),
      h("span.quiet.grow", null, images(state.count)),
      orders.length > 0 && menu("Order", orders, order, (chosen) => act("arrange", chosen)),
      others.length > 0 &&
        menu(
          "Merge into",
          [[null, "Merge into…"], ...others],
          null,
          (into) => into != null && act("merge", cluster, into, key),
        ),
      kind === "duplicates" &&
        state.count > 0 &&
        button("Tick copies", () => act("_tick_copies"), { title: "Tick all but the first of each group" }),
      ticked > 0 && button("Untick", () => act("_untick_all")),
      state.count > 0 && button(ticked ? `${verb} ${count(ticked)} ticked` : `${verb} all`, once),
      pager("images", state, (page) => act("turn", page)),
    );
  }

  function drawTile({ row, url, text, note, group, colour }, canTick) {
    const onchange = (event) => act("_tick", [row], event.target.checked);
    return h(
      "div.tile",
      { "data-row": row },
      h(
        "button",
        { title: `${text}\n${group}`, onclick: () => act("inspect", row) },
        picture(url),
        note && h("span.note", null, note),
      ),
      canTick && [
        h("input", { type: "checkbox", "aria-label": `Tick ${text}`, onchange }),
        h("span.line", null, dot(colour), h("span.grow", null, text)),
      ],
    );
  }

  function drawDetail(image) {
    detail.hidden = !image;
    lower.classList.toggle("with-detail", Boolean(image));
    if (!image) return;
    const { row, url, path, name, label, cluster, group, excluded, neighbours } = image;
    const close = button("✕", () => act("inspect", null), { "aria-label": "Close" });
    const heading = h("div.bar", null, h("b.grow", null, label || name || path.split("/").pop()), close);
    if (row == null)
      return fill(
        detail,
        heading,
        h("div.large", null, picture(url)),
        h("div.quiet", null, "The image that you searched by"),
      );
    const verb = excluded ? "Restore" : "Exclude";
    fill(
      detail,
      heading,
      h("div.large", null, picture(url)),
      h("div.path", null, path),
      h(
        "div.bar",
        null,
        button(group, () => act("open", cluster), { title: "Open its cluster" }),
        button(verb, () => act(verb.toLowerCase(), [row])),
        h("span.grow"),
        neighbours && button("More like it", () => act("_open_neighbours")),
      ),
      neighbours &&
        h(
          "div.neighbours",
          null,
          neighbours.map((tile) => drawTile(tile, false)),
        ),
    );
  }

  function update(parts) {
    if (parts.shelf) drawShelf(parts.shelf);
    if (parts.tiles)
      fill(
        tiles,
        parts.tiles.length ? parts.tiles.map((tile) => drawTile(tile, true)) : h("div.empty", null, "No images here."),
      );
    if ("detail" in parts) drawDetail(parts.detail);
    if (parts.row != null && tiles.matches(":hover")) detail.scrollIntoView({ block: "nearest" });
    for (const tile of tiles.querySelectorAll(".tile")) {
      tile.querySelector("input").checked = scene.ticked.includes(Number(tile.dataset.row));
      tile.classList.toggle("current", Number(tile.dataset.row) === scene.row);
    }
  }

  return { tabs, element: lower, update };
}
