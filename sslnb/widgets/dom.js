// What the views share. Python joins this file and a view's own into one module.

/** An element. Children are nodes or text, never markup, so a user's names cannot become HTML. */
function h(tag, props, ...children) {
  const [name, ...classes] = tag.split(".");
  const element = document.createElement(name);
  element.classList.add(...classes);
  for (const [key, value] of Object.entries(props ?? {})) {
    // A listener, because a handler that is set as a property cancels its event by returning false.
    if (key.startsWith("on")) element.addEventListener(key.slice(2), value);
    else if (value != null && value !== false) element.setAttribute(key, value === true ? "" : value);
  }
  return fill(element, ...children);
}

function fill(element, ...children) {
  element.replaceChildren(
    ...children.flat(Infinity).filter((child) => child != null && child !== false && child !== ""),
  );
  return element;
}

const button = (text, onclick, props) => h("button", { type: "button", onclick, ...props }, text);

/** A menu of `options`, each a value or a pair of value and text. */
function menu(label, options, chosen, onchoose) {
  const pairs = options.map((option) => (Array.isArray(option) ? option : [option, option]));
  const onchange = (event) => onchoose(pairs[event.target.selectedIndex][0]);
  const items = pairs.map(([value, text]) => h("option", { selected: value === chosen }, text));
  // JupyterLab's shortcuts match a focused menu before they reach the view's own mark, and would take its keys.
  return h("select", { "aria-label": label, title: label, onchange, "data-lm-suppress-shortcuts": true }, items);
}

/**
 * Connect `el` to a `Live` view in the kernel. `draw` maps a part of the scene to the function that draws it.
 * The view stays hidden, and its still in sight, until the kernel has answered.
 */
function connect(model, el, root, draw, onscene = () => {}) {
  const hider = h("style");
  const status = root.querySelector(".status");
  const painters = {
    still: (name) => (hider.textContent = `.${name}, .jp-OutputArea-child:has(.${name}) { display: none }`),
    status: ({ text, failed, busy }) => {
      fill(
        status,
        text && h(failed ? "span.error" : "span", { role: failed ? "alert" : "status" }, text),
        busy.map((doing) => h("span.busy", null, `${doing}…`)),
      );
      if (text && root.matches(":hover, :focus-within")) status.scrollIntoView({ block: "nearest" });
    },
    ...draw,
  };
  // Leaving a text box saves it. Redrawing then, between press and release, would take the click away from its button.
  let held = null;
  let limit;
  const release = () => {
    clearTimeout(limit); // or it would cut the next press short
    const waiting = held ?? [];
    held = null;
    for (const each of waiting) receive(...each);
  };
  root.addEventListener("pointerdown", (event) => {
    if (event.button !== 0 || !event.target.closest("button, [type=checkbox]")) return;
    held ??= [];
    clearTimeout(limit);
    limit = setTimeout(release, 3000);
    window.addEventListener("pointerup", () => setTimeout(release), { once: true });
  });
  const receive = (message, buffers) => {
    if (!message.parts) return;
    if (held) return held.push([message, buffers]);
    const parts = JSON.parse(message.parts);
    message.binary.forEach((name, place) => {
      const { buffer, byteOffset, byteLength } = buffers[place];
      parts[name] = buffer.slice(byteOffset, byteOffset + byteLength);
    });
    root.hidden = false;
    for (const [name, part] of Object.entries(parts)) painters[name]?.(part);
    onscene(parts);
  };
  root.hidden = true;
  root.dataset.lmSuppressShortcuts = "true";
  el.append(hider, h("div.sslnb-frame", null, root));
  model.on("msg:custom", receive);
  send(model, { do: "_quietly_connect" });
  return () => model.off("msg:custom", receive);
}

/** A view outlasts its kernel. After a restart there is nobody to tell, and the channel throws. */
function send(model, message, buffers) {
  try {
    model.send(message, undefined, buffers);
  } catch (error) {
    if (error.message !== "Cannot send") throw error;
  }
}
