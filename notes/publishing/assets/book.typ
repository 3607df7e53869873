// The PDF's template. Its fonts are those that Typst carries, so every machine sets the same pages.
#let blue = rgb("#0072b2")
#let horizontalrule = line(length: 100%, stroke: 0.5pt)
#let picture(body) = block(width: 100%, above: 1.4em, sticky: true, align(center, body))
#let picture-note(body) = block(breakable: false, inset: (x: 1.5em), below: 1.4em, text(size: 0.92em, body))
$if(highlighting-definitions)$
$highlighting-definitions$
$endif$

#set document(title: [$title$])
#set text(font: ("Libertinus Serif", "New Computer Modern Math"), size: 11pt, lang: "en", region: "GB")
#set par(justify: true, leading: 0.62em)
#set page(paper: "us-letter", margin: (x: 1.1in, y: 1in))
#show link: set text(fill: blue)
#show heading: set par(justify: false)
#show heading.where(level: 1): it => pagebreak(weak: true) + block(below: 1.2em, text(size: 22pt, it.body))
#show heading.where(level: 2): set text(size: 15pt, fill: blue)
#show heading.where(level: 2): set block(above: 2em, below: 0.9em)
#show heading.where(level: 3): set block(above: 1.5em, below: 0.8em)
#show quote.where(block: true): it => block(
  width: 100%, breakable: false, inset: 0.9em, fill: luma(246), above: 1.2em, below: 1.2em,
  stroke: (left: 2pt + blue), { set block(spacing: 0.9em); it.body })

#set table(inset: (x: 6pt, y: 4.5pt), stroke: (_, y) => (bottom: if y == 0 { 0.7pt } else { 0.3pt + luma(200) }))
#show table: set text(size: 9.5pt)
#show table: set par(justify: false)
#show table.cell: set align(left)

// A displayed formula cannot break, so one that is too wide is made smaller.
#show math.equation.where(block: true): it => layout(room => {
  let width = measure(it).width
  if width <= room.width { block(width: 100%, it) } else {
    scale(room.width / width * 100%, reflow: true, box(width: width, it))
  }
})

#v(1.2in)
#align(center)[
  #block(below: 1.2em, par(justify: false, text(size: 26pt, weight: "bold")[$title$]))
  #text(size: 14pt)[$subtitle$]
]
#show outline.entry.where(level: 1): set block(above: 1.1em)
#show outline.entry.where(level: 1): strong
#[
  #set text(size: 10pt)
  #set par(leading: 0.55em)
  #outline(title: [Contents], depth: 2, indent: 1.2em)
]

#set page(numbering: "1", header: context {
  let before = query(heading.where(level: 1).or(heading.where(level: 2))).filter(
    it => it.location().page() <= here().page())
  let opens = before.any(it => it.level == 1 and it.location().page() == here().page())
  if not opens { align(right, text(size: 9pt, style: "italic", before.last().body)) }
})

$body$
