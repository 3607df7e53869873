-- For the PDF: pictures at a size that suits the page, and formulas that Typst spaces well.

local PIXELS_PER_INCH, TEXT_WIDTH, MOST_HEIGHT = 135, 6.3, 4.6

function Image(image)
  local _, bytes = pandoc.mediabag.fetch(image.src)
  local size = pandoc.image.size(bytes)
  local inches = math.min(size.width / PIXELS_PER_INCH, TEXT_WIDTH, MOST_HEIGHT * size.width / size.height)
  image.attributes.width = string.format("%.2fin", inches)
  return image
end

function Div(div)
  for _, name in ipairs({ "picture", "picture-note" }) do
    if div.classes:includes(name) then
      div.content:insert(1, pandoc.RawBlock("typst", "#" .. name .. "["))
      div.content:insert(pandoc.RawBlock("typst", "]"))
      return div.content
    end
  end
end

-- Pandoc would spell out \big\lVert as the word "parallel", and leave wide spaces round a bracket
-- of \big, a bar, or a word of \text. These forms have neither fault.
function Math(formula)
  formula.text = formula.text
    :gsub("\\([bB]ig)[lr](%A)", "\\%1%2")
    :gsub("\\[bB]ig([(%[])", "\\left%1"):gsub("\\[bB]ig([)%]])", "\\right%1")
    :gsub("\\[bB]ig(%A)", "%1")
    :gsub("\\left\\l([vV]ert)", "\\l%1"):gsub("\\right\\r([vV]ert)", "\\r%1")
    :gsub("\\lvert", "\\left\\lvert"):gsub("\\rvert", "\\right\\rvert")
    :gsub("\\text{(%a+)}", "{\\mathrm{%1}}")
    :gsub("&&", "&& \\quad")
  return formula
end

-- A link to a file of the course would lead nowhere from a PDF.
function Link(link)
  if not link.target:match("^#") and not link.target:match("^https?:") then
    return link.content
  end
end
