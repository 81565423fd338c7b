// Pan and zoom a scene inside an SVG element. A box has `x`, `y`, `width` and `height` in the scene.

const MARGIN = 10;

const holds = (box, x, y) => x >= box.x && x <= box.x + box.width && y >= box.y && y <= box.y + box.height;

class Camera {
  x = 0;
  y = 0;
  scale = 1;

  constructor(view, scene, mostScale, moved) {
    Object.assign(this, { view, scene, mostScale, moved });
    view.classList.add("pannable");
    onDrag(view, (dx, dy) => this.move(this.x + dx, this.y + dy));
    onZoom(view, (...gesture) => this.zoom(...gesture));
  }

  /** The pixels that a box may fill. */
  get room() {
    const { width, height } = this.view.getBoundingClientRect();
    return { width: width - 2 * MARGIN, height: height - 2 * MARGIN };
  }

  move(x, y, scale = this.scale) {
    Object.assign(this, { x, y, scale });
    this.scene.setAttribute("transform", `translate(${x} ${y}) scale(${scale})`);
    this.moved?.();
  }

  zoom(factor, x = MARGIN + this.room.width / 2, y = MARGIN + this.room.height / 2) {
    const scale = clamp(this.scale * factor, 0.02, this.mostScale);
    const ratio = scale / this.scale;
    this.move(x - (x - this.x) * ratio, y - (y - this.y) * ratio, scale);
  }

  scaleToFit({ width, height }) {
    return Math.min(this.room.width / width, this.room.height / height);
  }

  /** Put a box in the middle. Of one that is too tall, show the top. */
  centre({ x, y, width, height }, scale) {
    const left = MARGIN + (this.room.width - width * scale) / 2;
    const top = MARGIN + Math.max(0, this.room.height - height * scale) / 2;
    this.move(left - x * scale, top - y * scale, scale);
  }

  /** Move as little as brings a box into view, or its top left corner if it is too large. */
  include({ x, y, width, height }) {
    const shift = (offset, start, size, room) =>
      Math.max(MARGIN - start * this.scale, Math.min(offset, MARGIN + room - (start + size) * this.scale));
    this.move(shift(this.x, x, width, this.room.width), shift(this.y, y, height, this.room.height));
  }

  /** Move so that no room is empty while a part of this box, the whole scene, is out of view. */
  cover({ x, y, width, height }) {
    const shift = (offset, start, size, room) => {
      const [first, spare] = [MARGIN - start * this.scale, room - size * this.scale];
      return spare > 0 ? first + spare / 2 : clamp(offset, first + spare, first);
    };
    this.move(shift(this.x, x, width, this.room.width), shift(this.y, y, height, this.room.height));
  }
}
