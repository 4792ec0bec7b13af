// Puts off costly drawing until an element is about to be seen, so that a long chat opens quickly.
const waiting = new WeakMap(); // by element: what to call

const observer = new IntersectionObserver(
  (entries) => {
    for (const { target, isIntersecting } of entries) {
      if (!isIntersecting) continue;
      observer.unobserve(target);
      waiting.get(target)();
    }
  },
  { scrollMargin: "600px" },
);

export function whenInView(element, draw) {
  waiting.set(element, draw);
  observer.observe(element);
}
