-- For wrk: asks for the pages `small` and `large`, and compares each answer with its file.
-- Every 2,000 right answers it makes the file `answered`.
local threads, pages, asked = {}, {}, 0
right, wrong = 0, 0

function setup(thread)
    table.insert(threads, thread)
end

function init()
    for _, name in ipairs({"small", "large"}) do
        pages[io.open(name, "rb"):read("*a")] = true
    end
end

function request()
    asked = asked + 1
    return wrk.format("GET", asked % 50 == 0 and "/large" or "/small")
end

function response(status, _, body)
    if status ~= 200 or not pages[body] then
        wrong = wrong + 1
        return
    end
    right = right + 1
    if right % 2000 == 0 then
        io.open("answered", "w"):close()
    end
end

function done(summary)
    local errors = summary.errors
    print(string.format("right %d wrong %d broken %d", threads[1]:get("right"),
                        threads[1]:get("wrong"),
                        errors.connect + errors.read + errors.write + errors.timeout))
end
