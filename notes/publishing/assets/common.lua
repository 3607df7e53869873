-- For both the site and the PDF: mark pictures and their captions, and let tables fit their text.

local function is_picture(inline)
  return inline.t == "Image" or inline.t == "RawInline" and inline.text:match('^<span class="film"')
end

function Para(para)
  local first = para.content[1]
  if is_picture(first) then
    return pandoc.Div(para, { class = "picture" })
  elseif first.t == "Emph" and pandoc.utils.stringify(first) == "Figure." then
    return pandoc.Div(para, { class = "picture-note" })
  end
end

-- A picture's description is for those who cannot see it, and is no caption.
function Figure(figure)
  local image = figure.content[1].content[1]
  image.attributes["fig-alt"] = pandoc.utils.stringify(figure.caption.long)
  image.caption = {}
  return pandoc.Div(pandoc.Para(image), { class = "picture" })
end

-- Pandoc would take the columns' widths from the dashes under the header.
function Table(tbl)
  tbl.colspecs = tbl.colspecs:map(function(spec) return { spec[1] } end)
  return tbl
end
