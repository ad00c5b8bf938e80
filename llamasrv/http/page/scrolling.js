/** Keeps the end of growing content in view, unless the reader has scrolled up. Returns a way to go back there. */
export function followEnd(scroller) {
  let isFollowing = true;
  let lastTop = 0;

  // Content may have grown since a scroll, so being short of the end does not show that the reader left it.
  function notePlace() {
    const { scrollTop, scrollHeight, clientHeight } = scroller;
    if (scrollHeight - scrollTop - clientHeight < 2) isFollowing = true;
    else if (scrollTop < lastTop) isFollowing = false;
    lastTop = scrollTop;
  }

  scroller.addEventListener("scroll", notePlace);
  new ResizeObserver(() => {
    notePlace();
    if (isFollowing) scroller.scrollTop = scroller.scrollHeight;
    lastTop = scroller.scrollTop;
  }).observe(scroller.firstElementChild);
  return () => (isFollowing = true);
}
