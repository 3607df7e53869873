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

-- Pandoc would take the columns' widths from the dashes under the header.
function Table(tbl)
  tbl.colspecs = tbl.colspecs:map(function(spec) return { spec[1] } end)
  return tbl
end
