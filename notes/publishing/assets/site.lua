-- Formulas as MathML that browsers space as TeX would, and tables that scroll on a phone.

local function mathml(formula)
  local html = pandoc.write(pandoc.Pandoc(pandoc.Plain(formula)), "html", { html_math_method = "mathml", wrap_text = "none" })
  if not html:match("^<math") then
    error("Could not convert TeX: " .. formula.text)
  end
  -- The TeX source would show in the results of a search.
  html = html:gsub("<annotation.-</annotation>", ""):gsub("</?semantics>", "")
  -- Pandoc hides "log" in a row of its own, where it gets no space. One before a bracket needs none.
  html = html:gsub('<mrow><mi mathvariant="normal">(%a+)</mi><mo>&#8289;</mo></mrow>', '<mo class="name" lspace="0.1em" rspace="0.17em">%1</mo>')
  html = html:gsub('rspace="0.17em">(%a+</mo><mo stretchy="%a+" form="prefix")', 'rspace="0">%1')
  -- A bracket of \big is no operator between two terms, wherever it stands.
  html = html:gsub('<mo minsize', '<mo lspace="0" rspace="0" symmetric="true" minsize')
  html = html:gsub("<mo>′</mo>", '<mo class="prime" lspace="0" rspace="0">′</mo>')
  if formula.text:match("\\begin{aligned}") then
    html = html:gsub("<mtable", '<mtable displaystyle="true"')
  end
  return html
end

-- A browser cannot break a formula across lines. So cut it at each \qquad that stands in no group.
local function pieces(text)
  if text:match("\\begin") or text:match("\\left[^a]") then return { text } end
  local found, piece = {}, ""
  for part in (text .. "\\qquad"):gmatch("(.-)\\qquad") do
    piece = piece .. part
    if piece:gsub("%b{}", ""):match("{") then
      piece = piece .. "\\qquad"
    elseif piece:match("%S") then
      found[#found + 1], piece = piece, ""
    end
  end
  return found
end

local function set(formula)
  if formula.mathtype == "InlineMath" then
    local html = mathml(formula)
    return #formula.text > 40 and '<span class="long">' .. html .. "</span>" or html
  end
  local html = ""
  for _, piece in ipairs(pieces(formula.text)) do
    html = html .. mathml(pandoc.Math("DisplayMath", piece))
  end
  return '<span class="formula">' .. html .. "</span>"
end

-- A line may break after a formula, but not before the stop or comma that follows it.
function Inlines(inlines)
  for index, inline in ipairs(inlines) do
    if inline.t == "Math" then
      local html, after = set(inline), inlines[index + 1]
      local marks = inline.mathtype == "InlineMath" and after and after.t == "Str" and after.text:match("^[.,;:?)]+")
      if marks then
        after.text = after.text:sub(#marks + 1)
        html = '<span class="text-nowrap">' .. html .. marks .. "</span>"
      end
      inlines[index] = pandoc.RawInline("html", html)
    end
  end
  return inlines
end

function Table(tbl)
  return pandoc.Div(tbl, { class = "wide" })
end
