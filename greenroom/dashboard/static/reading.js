// Shows the values of a chart at the second under the pointer.

const cursor = document.querySelector("#reading");
let pointer = null;

export function showReading() {
  const chart = pointer && document.elementFromPoint(pointer.x, pointer.y)?.closest("[data-readings]");
  cursor.hidden = !chart;
  if (!chart) return;
  const readings = chart.dataset.readings.split("\n");
  const { left, top, width, height } = chart.querySelector("svg").getBoundingClientRect();
  const steps = Math.max(readings.length - 1, 1);
  const index = Math.min(Math.max(Math.round((steps * (pointer.x - left)) / width), 0), readings.length - 1);
  cursor.firstChild.textContent = readings[index];
  cursor.style.cssText = `left:${left + (width * index) / steps}px;top:${top}px;height:${height}px;--along:${index / steps}`;
}

addEventListener("pointermove", ({ clientX: x, clientY: y }) => {
  pointer = { x, y };
  showReading();
});
addEventListener("scroll", showReading);
