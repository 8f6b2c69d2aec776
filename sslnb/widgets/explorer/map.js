// The map: points on a canvas, with zoom, pan, hover, thumbnails and a lasso. Places run from 0 to 65535.

const EXTENT = 65535;
const THUMBNAIL = 32;
const MARGIN = 40;

class FeatureMap {
  constructor(act) {
    Object.assign(this, { act, tool: "lasso", withImages: true, peeks: new Map(), typical: [], pinned: [], row: null });
    this.canvas = h("canvas");
    this.overlay = h("canvas.overlay", { "aria-label": "Map of the features" });
    this.tip = h("div.tip", { hidden: true });
    this.note = h("div.empty");
    this.element = h("div.map", null, this.canvas, this.overlay, this.note, this.tip);
    this.reset();
    this.observer = new ResizeObserver(() => this.changed());
    this.observer.observe(this.element);
    Object.assign(this.overlay, {
      onpointerdown: (event) => this.press(event),
      onpointermove: (event) => this.move(event),
      onpointerup: (event) => this.release(event),
      onpointerleave: () => this.hover(null),
      ondblclick: () => this.reset(),
    });
    this.overlay.addEventListener("wheel", (event) => this.wheel(event), { passive: false });
  }

  set(data) {
    Object.assign(this, data);
    this.note.hidden = Boolean(this.places);
    this.changed();
  }

  reset() {
    this.set({ zoom: 1, centre: [EXTENT / 2, EXTENT / 2] });
  }

  /** Pixels for each unit across and down, and the pixel at which place (0, 0) lies. */
  get frame() {
    const { clientWidth: width, clientHeight: height } = this.element;
    const [across, down] = [width, height].map((length) => (this.zoom * (length - MARGIN)) / EXTENT);
    const [left, top] = [width / 2 - this.centre[0] * across, height / 2 - this.centre[1] * down];
    return { width, height, across, down, left, top };
  }

  toPlace([x, y], { across, down, left, top } = this.frame) {
    return [(x - left) / across, (y - top) / down];
  }

  toPixel(row, { across, down, left, top }) {
    return [left + this.places[2 * row] * across, top + this.places[2 * row + 1] * down];
  }

  changed() {
    cancelAnimationFrame(this.drawing);
    this.drawing = requestAnimationFrame(() => this.draw());
    clearTimeout(this.pinning);
    this.pinning = setTimeout(() => this.pin(), 200);
  }

  draw() {
    const frame = this.frame;
    if (!this.places || !this.colours || !this.chosen || !frame.width) return;
    this.inSight = rowsWithin(this, this.toPlace([0, 0], frame), this.toPlace([frame.width, frame.height], frame));
    const paint = this.inSight.length > MOST_DISCS ? drawPixels : drawDiscs;
    paint(cleared(this.canvas, frame), this, frame);
    this.drawOverlay();
    this.element.dataset.points = this.inSight.length;
  }

  drawOverlay() {
    const frame = this.frame,
      context = cleared(this.overlay, frame);
    const ink = getComputedStyle(this.element).color;
    for (const row of this.withImages ? this.pinned : []) {
      const image = this.peeks.get(row)?.image;
      if (!image?.naturalWidth || this.colours[row] === HIDDEN) continue;
      const [x, y] = this.toPixel(row, frame).map((middle) => Math.round(middle - THUMBNAIL / 2));
      context.fillStyle = this.palette[this.colours[row]];
      context.beginPath();
      context.roundRect(x - 2, y - 2, THUMBNAIL + 4, THUMBNAIL + 4, 4);
      context.fill();
      context.imageSmoothingQuality = "high";
      context.drawImage(image, x, y, THUMBNAIL, THUMBNAIL);
    }
    Object.assign(context, { strokeStyle: ink, lineWidth: 2, fillStyle: "#4269d022" });
    if (this.row != null && this.places) {
      context.beginPath();
      context.arc(...this.toPixel(this.row, frame), 8, 0, 2 * Math.PI);
      context.stroke();
    }
    if (this.lasso) {
      context.beginPath();
      for (const [x, y] of this.lasso) context.lineTo(frame.left + x * frame.across, frame.top + y * frame.down);
      context.closePath();
      context.lineWidth = 1.2;
      context.setLineDash([5, 4]);
      context.fill();
      context.stroke();
    }
  }

  /** Choose well-spaced points to show as thumbnails: typical ones first, then those shown already, then any. */
  pin() {
    if (!this.inSight || !this.withImages) return;
    const frame = this.frame,
      taken = [],
      margin = THUMBNAIL / 2 + 2,
      gap = THUMBNAIL * (this.zoom > 2 ? 1.3 : 2);
    const stride = Math.ceil(this.inSight.length / 3000);
    const candidates = [...this.typical, ...this.pinned];
    for (let place = 0; place < this.inSight.length; place += stride) candidates.push(this.inSight[place]);
    this.pinned = candidates.filter((row) => {
      const [x, y] = this.toPixel(row, frame);
      const fits = x > margin && y > margin && x < frame.width - margin && y < frame.height - margin;
      const isFree =
        fits &&
        this.colours[row] !== HIDDEN &&
        taken.every(([a, b]) => Math.max(Math.abs(a - x), Math.abs(b - y)) > gap);
      return isFree && taken.push([x, y]);
    });
    this.fetch(this.pinned);
    this.drawOverlay();
  }

  fetch(rows) {
    if (this.peeks.size > 3000) this.peeks.clear();
    const missing = rows.filter((row) => !this.peeks.has(row));
    for (const row of missing) this.peeks.set(row, null);
    if (missing.length) this.act("_quietly_peek", missing);
  }

  forget() {
    this.peeks.clear();
    this.changed();
  }

  receive(tiles) {
    const onload = () => {
      cancelAnimationFrame(this.loading);
      this.loading = requestAnimationFrame(() => this.drawOverlay());
    };
    for (const tile of tiles)
      this.peeks.set(tile.row, { ...tile, image: tile.url && h("img", { src: tile.url, onload }) });
    this.showTip();
  }

  /** The row whose thumbnail or point is under a pixel, or null. */
  rowAt([x, y]) {
    const frame = this.frame,
      isOver = ([a, b]) => Math.max(Math.abs(a - x), Math.abs(b - y)) < THUMBNAIL / 2;
    const pinned = this.withImages ? this.pinned.find((row) => isOver(this.toPixel(row, frame))) : null;
    if (pinned != null) return pinned;
    const [px, py] = this.toPlace([x, y], frame),
      { places } = this;
    let found = null,
      least = 10 ** 2;
    for (const row of this.inSight ?? []) {
      const distance = ((places[2 * row] - px) * frame.across) ** 2 + ((places[2 * row + 1] - py) * frame.down) ** 2;
      if (distance < least) ((found = row), (least = distance));
    }
    return found;
  }

  hover(pixel) {
    const row = pixel && this.rowAt(pixel);
    this.hovered = row == null ? null : { row, pixel };
    clearTimeout(this.peeking);
    if (this.hovered) this.peeking = setTimeout(() => this.fetch([row]), 40);
    this.showTip();
  }

  showTip() {
    const tile = this.hovered && this.peeks.get(this.hovered.row);
    this.tip.hidden = !tile;
    if (!tile) return;
    const [x, y] = this.hovered.pixel,
      { width, height } = this.frame;
    fill(this.tip, tile.url && h("img", { src: tile.url }), h("b", null, tile.text), h("span", null, tile.group));
    this.tip.style.left = `${x + 130 > width ? x - 124 : x + 16}px`;
    this.tip.style.top = `${Math.max(2, Math.min(y - 30, height - 146))}px`;
  }

  zoomBy(factor, pixel) {
    const { width, height } = this.frame,
      at = pixel ?? [width / 2, height / 2],
      before = this.toPlace(at);
    this.zoom = Math.max(0.8, Math.min(300, this.zoom * factor));
    const after = this.toPlace(at);
    this.set({ centre: this.centre.map((value, axis) => value + before[axis] - after[axis]) });
  }

  /** The wheel zooms after a click on the map, or with Ctrl as in a pinch. Otherwise the notebook scrolls past. */
  wheel(event) {
    if (!event.ctrlKey && !event.metaKey && !this.isActive) return;
    event.preventDefault();
    this.zoomBy(Math.exp(-event.deltaY * (event.deltaMode ? 0.05 : 0.003)), [event.offsetX, event.offsetY]);
  }

  press(event) {
    if (!this.places || event.button === 2) return;
    event.preventDefault();
    this.overlay.setPointerCapture(event.pointerId);
    const start = [event.offsetX, event.offsetY],
      place = this.toPlace(start);
    const pans = event.button === 1 || (this.tool === "pan") !== event.shiftKey;
    this.isActive = true;
    this.element.onpointerleave = () => (this.isActive = false);
    this.drag = { start, place, pans, hasMoved: false, polygon: [place] };
    this.hover(null);
  }

  move(event) {
    const pixel = [event.offsetX, event.offsetY],
      { drag } = this;
    if (!drag) return this.places && this.hover(pixel);
    drag.hasMoved ||= Math.hypot(pixel[0] - drag.start[0], pixel[1] - drag.start[1]) > 4;
    if (!drag.hasMoved) return;
    const place = this.toPlace(pixel);
    if (drag.pans)
      return this.set({ centre: this.centre.map((value, axis) => value + drag.place[axis] - place[axis]) });
    drag.polygon.push(place);
    this.lasso = drag.polygon;
    this.drawOverlay();
  }

  release() {
    const { drag } = this;
    this.drag = null;
    if (drag?.hasMoved && !drag.pans) this.act("_lasso", drag.polygon);
    const row = drag && !drag.hasMoved ? this.rowAt(drag.start) : null;
    if (row != null) this.act("inspect", row);
  }
}
