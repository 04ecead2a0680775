// Choosing a line of source, a finding or a statement shows that line and its statements.
function select(anchor, chosenStatement) {
  const line = document.getElementById(anchor);
  if (!line) return;
  document.querySelectorAll(".selected").forEach((each) => each.classList.remove("selected"));
  const statements = [...document.querySelectorAll(`.sir > a[href="#${anchor}"]`)];
  [line, ...statements].forEach((each) => each.classList.add("selected"));
  reveal(chosenStatement || statements[0]);
  reveal(line);
}

function reveal(element) {
  if (!element) return;
  for (let parent = element; (parent = parent.parentElement.closest("details")); ) {
    parent.open = true;
  }
  element.scrollIntoView({ block: "nearest" });
}

document.addEventListener("click", (event) => {
  const link = event.target.closest("a[href^='#']");
  const line = event.target.closest("#sources .listing > [id]");
  if (link) {
    event.preventDefault();
    select(link.hash.slice(1), link.closest(".sir") && link);
  } else if (line) {
    select(line.id);
  }
});

select(location.hash.slice(1));
